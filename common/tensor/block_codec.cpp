#include "common/tensor/block_codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "common/base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/block_codec.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

// The compiler vectorises these loops of fixed length, once for each target.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {

constexpr std::size_t kWhole = kBlockElements;
constexpr std::size_t kHalf = kWhole / 2;
constexpr std::int32_t kTooLarge = 0x7e800000;  // 2^126
constexpr std::int32_t kTooSmall = 0x06800000;  // 2^-114: below it a scale could be subnormal

constexpr std::size_t bytes_of_block(Coding coding) {
  return coding == Coding::kInt8 ? kWhole : kHalf;
}

constexpr std::size_t bytes_of_scales(std::size_t elements) {
  return (elements + 2 * kWhole - 1) / (2 * kWhole) * sizeof(float);
}

// Beside 1.5 * 2^23 a float's last bit is worth 1, so the sum's low bits are the nearest integer.
HWY_INLINE std::uint32_t nearest_bits(float value) {
  return std::bit_cast<std::uint32_t>(value + 0x1.8p23F);
}

HWY_INLINE bool pack_block(const float* HWY_RESTRICT values, Coding coding, std::uint16_t& scale,
                           std::uint8_t* HWY_RESTRICT bytes) {
  // The bits of sizes are in the order of the sizes, with NaN above all.
  std::int32_t most = 0;
  for (std::size_t i = 0; i < kWhole; ++i) {
    const std::int32_t size = std::bit_cast<std::int32_t>(values[i]) & 0x7fffffff;
    most = size > most ? size : most;
  }
  if (most >= kTooLarge) return false;
  scale = 0;
  float inverse = 0;
  if (most >= kTooSmall) {
    const float exact = std::bit_cast<float>(most) / (coding == Coding::kInt8 ? 127.0F : 7.0F);
    scale = static_cast<std::uint16_t>((std::bit_cast<std::uint32_t>(exact) + 0xffff) >> 16);
    inverse = 1 / std::bit_cast<float>(std::uint32_t{scale} << 16);
  }
  if (coding == Coding::kInt8) {
    for (std::size_t i = 0; i < kWhole; ++i)
      bytes[i] = static_cast<std::uint8_t>(nearest_bits(values[i] * inverse));
    return true;
  }
  for (std::size_t i = 0; i < kHalf; ++i) {
    const std::uint32_t low = nearest_bits(values[i] * inverse) + 8;
    const std::uint32_t high = nearest_bits(values[i + kHalf] * inverse) + 8;
    bytes[i] = static_cast<std::uint8_t>((low & 15) | (high << 4));
  }
  return true;
}

HWY_INLINE void unpack_block(const std::uint8_t* HWY_RESTRICT bytes, Coding coding, float scale,
                             float* HWY_RESTRICT values) {
  if (coding == Coding::kInt8) {
    for (std::size_t i = 0; i < kWhole; ++i)
      values[i] = scale * static_cast<float>(static_cast<std::int8_t>(bytes[i]));
    return;
  }
  for (std::size_t i = 0; i < kHalf; ++i) {
    values[i] = scale * static_cast<float>((bytes[i] & 15) - 8);
    values[i + kHalf] = scale * static_cast<float>((bytes[i] >> 4) - 8);
  }
}

bool pack_blocks(std::span<const float> values, Coding coding, std::uint8_t* scales) {
  std::uint8_t* bytes = scales + bytes_of_scales(values.size());
  std::fill(scales, bytes, 0);
  for (std::size_t first = 0; first < values.size(); first += kWhole) {
    std::array<float, kWhole> padded;
    const float* block = &values[first];
    if (values.size() - first < kWhole) {
      padded.fill(0);
      std::ranges::copy(values.subspan(first), padded.begin());
      block = padded.data();
    }
    std::uint16_t scale = 0;
    if (!pack_block(block, coding, scale, bytes)) return false;
    std::memcpy(scales, &scale, sizeof scale);
    scales += sizeof scale;
    bytes += bytes_of_block(coding);
  }
  return true;
}

void unpack_blocks(const std::uint8_t* scales, Coding coding, std::span<float> values) {
  const std::uint8_t* bytes = scales + bytes_of_scales(values.size());
  for (std::size_t first = 0; first < values.size(); first += kWhole) {
    std::array<float, kWhole> padded;
    const std::size_t count = std::min(kWhole, values.size() - first);
    std::uint16_t scale = 0;
    std::memcpy(&scale, scales, sizeof scale);
    unpack_block(bytes, coding, std::bit_cast<float>(std::uint32_t{scale} << 16),
                 count < kWhole ? padded.data() : &values[first]);
    if (count < kWhole) std::copy_n(padded.begin(), count, &values[first]);
    scales += sizeof scale;
    bytes += bytes_of_block(coding);
  }
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(pack_blocks);
HWY_EXPORT(unpack_blocks);

bool encode_blocks(std::span<const float> values, Coding coding, std::span<float> words) {
  invariant(has_blocks(coding) && coded_words(coding, values.size()) == words.size(),
            "coded blocks have the wrong size");
  return HWY_DYNAMIC_DISPATCH(pack_blocks)(values, coding,
                                           reinterpret_cast<std::uint8_t*>(words.data()));
}

void decode_blocks(std::span<const float> words, Coding coding, std::span<float> values) {
  invariant(has_blocks(coding) && coded_words(coding, values.size()) == words.size(),
            "coded blocks have the wrong size");
  HWY_DYNAMIC_DISPATCH(unpack_blocks)
  (reinterpret_cast<const std::uint8_t*>(words.data()), coding, values);
}

}  // namespace paceline
#endif
