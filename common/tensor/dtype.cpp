#include "common/tensor/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/base/error.h"

// Highway 1.0 truncates in its 16-bit conversions on some targets. These round alike everywhere.

namespace paceline {
namespace {

constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};
constexpr std::uint32_t kFloatInfinity = 0x7f800000;
constexpr std::uint32_t kRebias = (127U - 15U) << 23;

// Drops the low `bits` bits, rounding to nearest, ties to even.
constexpr std::uint32_t shift_rounded(std::uint32_t value, unsigned bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1U)) >> bits;
}

float from_float16(std::uint16_t half) {
  const std::uint32_t magnitude = half & 0x7fffU;
  float value = static_cast<float>(magnitude) * 0x1p-24F;
  if (magnitude >= 0x7c00) {
    value = std::bit_cast<float>(kFloatInfinity | (magnitude << 13));
  } else if (magnitude >= 0x0400) {
    value = std::bit_cast<float>((magnitude << 13) + kRebias);
  }
  return (half & 0x8000U) != 0 ? -value : value;
}

std::uint16_t to_float16(float value) {
  const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16) & 0x8000U;
  const float size = std::fabs(value);
  if (std::isnan(value)) return sign | 0x7e00U;
  if (size >= 65520.0F) return sign | 0x7c00U;
  if (size < 0x1p-14F) return sign | static_cast<std::uint32_t>(std::rint(size * 0x1p24F));
  return sign | shift_rounded(std::bit_cast<std::uint32_t>(size) - kRebias, 13);
}

float from_bfloat16(std::uint16_t half) { return std::bit_cast<float>(std::uint32_t{half} << 16); }

std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return std::isnan(value) ? (bits >> 16) | 0x40U : shift_rounded(bits, 16);
}

template <float (*Convert)(std::uint16_t)>
void widen_each(const std::byte* from, std::span<float> to) {
  for (std::size_t i = 0; i < to.size(); ++i) {
    std::uint16_t half = 0;
    std::memcpy(&half, from + i * sizeof half, sizeof half);
    to[i] = Convert(half);
  }
}

template <std::uint16_t (*Convert)(float)>
void narrow_each(std::span<const float> from, std::byte* to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    const std::uint16_t half = Convert(from[i]);
    std::memcpy(to + i * sizeof half, &half, sizeof half);
  }
}

}  // namespace

std::string_view name_of(DType type) {
  if (type == DType::kFloat32) return "float32";
  return type == DType::kFloat16 ? "float16" : "bfloat16";
}

std::vector<std::string> dtype_names() {
  std::vector<std::string> names;
  for (const DType type : kTypes) names.emplace_back(name_of(type));
  return names;
}

DType parse_dtype(std::string_view name) {
  for (const DType type : kTypes) {
    if (name == name_of(type)) return type;
  }
  if (name == "int8" || name == "int4") {
    fail<UsageError>(
        "{} is a wire type only for local steps, whose differences it can carry.\n  Add "
        "--local-steps H, or choose float32, float16 or bfloat16.",
        name);
  }
  fail<UsageError>("there is no type '{}'. Choose float32, float16 or bfloat16.", name);
}

void widen(const void* from, DType type, std::span<float> to) {
  if (type == DType::kFloat16) {
    widen_each<from_float16>(static_cast<const std::byte*>(from), to);
  } else if (type == DType::kBFloat16) {
    widen_each<from_bfloat16>(static_cast<const std::byte*>(from), to);
  } else if (from != to.data() && !to.empty()) {
    std::memcpy(to.data(), from, to.size_bytes());
  }
}

void narrow(std::span<const float> from, DType type, void* to) {
  if (type == DType::kFloat16) {
    narrow_each<to_float16>(from, static_cast<std::byte*>(to));
  } else if (type == DType::kBFloat16) {
    narrow_each<to_bfloat16>(from, static_cast<std::byte*>(to));
  } else if (to != from.data() && !from.empty()) {
    std::memcpy(to, from.data(), from.size_bytes());
  }
}

}  // namespace paceline
