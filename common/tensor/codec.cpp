#include "common/tensor/codec.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

#include "common/base/error.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/codec.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

// Highway 1.0 truncates in its 16-bit conversions on some targets, so these work on the bits. An
// array's tail is padded and goes through the same code as its body.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

constexpr std::size_t kBlock = 16;  // the elements of one 2-bit word

using Floats = hn::CappedTag<float, kBlock>;
using Ints = hn::Rebind<std::int32_t, Floats>;
using Words = hn::Rebind<std::uint32_t, Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using FloatVector = hn::Vec<Floats>;
using IntVector = hn::Vec<Ints>;

HWY_INLINE IntVector ints(std::int32_t value) { return hn::Set(Ints(), value); }
HWY_INLINE IntVector bits_of(FloatVector values) { return hn::BitCast(Ints(), values); }
HWY_INLINE IntVector size_bits(FloatVector values) { return bits_of(hn::Abs(values)); }

constexpr std::int32_t kInfinity = 0x7f800000;
constexpr std::int32_t kRebias = (127 - 15) << 23;
constexpr std::int32_t kFloat16Overflow = 0x477ff000;  // 65520

// Drops the low bits, rounding to nearest, ties to even.
template <int kBits>
HWY_INLINE IntVector shift_rounded(IntVector value) {
  const IntVector odd = hn::And(hn::ShiftRight<kBits>(value), ints(1));
  return hn::ShiftRight<kBits>(hn::Add(hn::Add(value, ints((1 << (kBits - 1)) - 1)), odd));
}

// The 16 bits of each value, in the low half of its lane.
template <DType kType>
HWY_INLINE IntVector narrowed(FloatVector values) {
  const IntVector sign = hn::And(hn::ShiftRight<16>(bits_of(values)), ints(0x8000));
  const IntVector size = size_bits(values);
  const auto is_nan = hn::Gt(size, ints(kInfinity));
  if constexpr (kType == DType::kBFloat16) {
    return hn::Or(sign, hn::IfThenElse(is_nan, hn::Or(hn::ShiftRight<16>(size), ints(0x40)),
                                       shift_rounded<16>(hn::Min(size, ints(kInfinity)))));
  } else {
    // The last bit of a float beside 0.5 is worth 2^-24, as that of a subnormal float16 is.
    const FloatVector half = hn::Set(Floats(), 0.5F);
    const IntVector subnormal = hn::Sub(bits_of(hn::Add(hn::Abs(values), half)), bits_of(half));
    const IntVector normal =
        shift_rounded<13>(hn::Sub(hn::Min(size, ints(kFloat16Overflow)), ints(kRebias)));
    const IntVector number = hn::IfThenElse(hn::Lt(size, ints(0x38800000)), subnormal, normal);
    return hn::Or(sign, hn::IfThenElse(is_nan, ints(0x7e00), number));
  }
}

template <DType kType>
HWY_INLINE FloatVector widened(IntVector halves) {
  const IntVector top = hn::BitCast(Ints(), hn::ShiftLeft<16>(hn::BitCast(Words(), halves)));
  if constexpr (kType == DType::kBFloat16) {
    return hn::BitCast(Floats(), top);
  } else {
    const IntVector size = hn::And(halves, ints(0x7fff));
    const IntVector moved = hn::ShiftLeft<13>(size);
    const IntVector subnormal =
        bits_of(hn::Mul(hn::ConvertTo(Floats(), size), hn::Set(Floats(), 0x1p-24F)));
    const IntVector large = hn::IfThenElse(
        hn::Lt(size, ints(0x7c00)), hn::Add(moved, ints(kRebias)), hn::Or(moved, ints(kInfinity)));
    return hn::CopySignToAbs(
        hn::BitCast(Floats(), hn::IfThenElse(hn::Lt(size, ints(0x400)), subnormal, large)),
        hn::BitCast(Floats(), top));
  }
}

// Converts whole blocks. Returns false if a value became a float16 that is not finite.
template <DType kType, typename From, typename To>
HWY_INLINE bool convert_blocks(const From* from, To* to, std::size_t count) {
  IntVector largest = ints(0);
  for (std::size_t i = 0; i < count; i += hn::Lanes(Floats())) {
    IntVector halves;
    if constexpr (std::is_same_v<From, float>) {
      const FloatVector values = hn::LoadU(Floats(), from + i);
      if constexpr (kType == DType::kFloat16) largest = hn::Max(largest, size_bits(values));
      halves = narrowed<kType>(values);
    } else {
      halves = hn::PromoteTo(Ints(), hn::LoadU(Halves(), from + i));
    }
    if constexpr (std::is_same_v<To, float>) {
      hn::StoreU(widened<kType>(halves), Floats(), to + i);
    } else {
      hn::StoreU(hn::DemoteTo(Halves(), halves), Halves(), to + i);
    }
  }
  return hn::AllTrue(Ints(), hn::Lt(largest, ints(kFloat16Overflow)));
}

template <DType kType, typename From, typename To>
bool convert(const From* from, To* to, std::size_t count) {
  const std::size_t body = count / kBlock * kBlock;
  const bool body_fits = convert_blocks<kType>(from, to, body);
  if (body == count) return body_fits;
  std::array<From, kBlock> tail{};
  std::array<To, kBlock> result{};
  std::memcpy(tail.data(), from + body, (count - body) * sizeof(From));
  const bool tail_fits = convert_blocks<kType>(tail.data(), result.data(), kBlock);
  std::memcpy(to + body, result.data(), (count - body) * sizeof(To));
  return body_fits && tail_fits;
}

template <typename From, typename To>
bool convert(DType type, const From* from, To* to, std::size_t count) {
  return type == DType::kFloat16 ? convert<DType::kFloat16>(from, to, count)
                                 : convert<DType::kBFloat16>(from, to, count);
}

bool narrow_values(std::span<const float> values, DType type, std::uint16_t* halves) {
  return convert(type, values.data(), halves, values.size());
}

bool round_values(std::span<const float> values, DType type, float* rounded) {
  return convert(type, values.data(), rounded, values.size());
}

void widen_values(const std::uint16_t* halves, DType type, std::span<float> values) {
  convert(type, halves, values.data(), values.size());
}

// The low one of each element's two bits, in a little-endian word.
constexpr std::array<std::uint32_t, kBlock> kLowBits = [] {
  std::array<std::uint32_t, kBlock> bits{};
  for (std::size_t i = 0; i < kBlock; ++i) bits[i] = 1U << (i / 4 * 8 + 6 - i % 4 * 2);
  return bits;
}();

HWY_INLINE FloatVector fed_back(const float* values, float gain, const float* residual) {
  return hn::Add(hn::LoadU(Floats(), residual),
                 hn::Mul(hn::Set(Floats(), gain), hn::LoadU(Floats(), values)));
}

HWY_INLINE bool sums_are_finite(const float* values, float gain, const float* residual,
                                std::size_t count) {
  IntVector largest = ints(0);
  for (std::size_t i = 0; i < count; i += hn::Lanes(Floats())) {
    largest = hn::Max(largest, size_bits(fed_back(values + i, gain, residual + i)));
  }
  return hn::AllTrue(Ints(), hn::Lt(largest, ints(kInfinity)));
}

HWY_INLINE void pack_block(const float* values, float gain, float threshold, float* residual,
                           float* word) {
  const FloatVector step = hn::Set(Floats(), threshold);
  auto bits = hn::Zero(Words());
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(Floats())) {
    const FloatVector sum = fed_back(values + i, gain, residual + i);
    const auto sent = hn::Ge(hn::Abs(sum), step);
    const auto positive = hn::Ge(sum, step);
    hn::StoreU(hn::IfThenElse(sent, hn::Sub(sum, hn::CopySignToAbs(step, sum)), sum), Floats(),
               residual + i);
    const auto low = hn::LoadU(Words(), &kLowBits[i]);
    bits = hn::Or(bits, hn::IfThenElseZero(hn::RebindMask(Words(), sent), hn::ShiftLeft<1>(low)));
    bits = hn::Or(bits, hn::IfThenElseZero(hn::RebindMask(Words(), positive), low));
  }
  const std::uint32_t packed = hn::GetLane(hn::SumOfLanes(Words(), bits));
  std::memcpy(word, &packed, sizeof packed);
}

bool pack_values(std::span<const float> values, float gain, float threshold, float* residual,
                 float* words) {
  const std::size_t body = values.size() / kBlock * kBlock;
  const std::size_t rest = values.size() - body;
  std::array<float, kBlock> tail{};
  std::array<float, kBlock> tail_residual{};
  std::copy_n(values.data() + body, rest, tail.data());
  std::copy_n(residual + body, rest, tail_residual.data());
  if (!sums_are_finite(values.data(), gain, residual, body) ||
      !sums_are_finite(tail.data(), gain, tail_residual.data(), rest == 0 ? 0 : kBlock)) {
    return false;
  }
  for (std::size_t i = 0; i < body; i += kBlock) {
    pack_block(&values[i], gain, threshold, residual + i, words + i / kBlock);
  }
  if (rest > 0)
    pack_block(tail.data(), gain, threshold, tail_residual.data(), words + body / kBlock);
  std::copy_n(tail_residual.data(), rest, residual + body);
  return true;
}

HWY_INLINE void unpack_block(const float* word, float threshold, float* values) {
  std::uint32_t packed = 0;
  std::memcpy(&packed, word, sizeof packed);
  const auto bits = hn::Set(Words(), packed);
  const FloatVector step = hn::Set(Floats(), threshold);
  const FloatVector nan = hn::Set(Floats(), std::numeric_limits<float>::quiet_NaN());
  for (std::size_t i = 0; i < kBlock; i += hn::Lanes(Floats())) {
    const auto low_bit = hn::LoadU(Words(), &kLowBits[i]);
    const auto low = hn::RebindMask(Floats(), hn::TestBit(bits, low_bit));
    const auto high = hn::RebindMask(Floats(), hn::TestBit(bits, hn::ShiftLeft<1>(low_bit)));
    hn::StoreU(hn::IfThenElse(high, hn::IfThenElse(low, step, hn::Neg(step)),
                              hn::IfThenElseZero(low, nan)),
               Floats(), values + i);
  }
}

void unpack_values(const float* words, float threshold, std::span<float> values) {
  const std::size_t body = values.size() / kBlock * kBlock;
  for (std::size_t i = 0; i < body; i += kBlock) {
    unpack_block(words + i / kBlock, threshold, &values[i]);
  }
  if (body == values.size()) return;
  std::array<float, kBlock> tail{};
  unpack_block(words + body / kBlock, threshold, tail.data());
  std::copy_n(tail.data(), values.size() - body, &values[body]);
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {
namespace {

constexpr float kLargestFloat16 = 65504;

void require_sizes(Coding coding, std::size_t elements, std::size_t words) {
  invariant(coded_words(coding, elements) == words, "coded values have the wrong size");
}

}  // namespace

HWY_EXPORT(narrow_values);
HWY_EXPORT(round_values);
HWY_EXPORT(widen_values);
HWY_EXPORT(pack_values);
HWY_EXPORT(unpack_values);

std::string_view name_of(Coding coding) {
  if (has_blocks(coding)) return coding == Coding::kInt8 ? "int8" : "int4";
  return coding == Coding::kTwoBit ? "2bit" : name_of(static_cast<DType>(coding));
}

Coding parse_wire_type(std::string_view name) {
  using enum Coding;
  for (const Coding coding : {kFloat32, kFloat16, kBFloat16, kInt8, kInt4}) {
    if (name == name_of(coding)) return coding;
  }
  fail<UsageError>("there is no wire type '{}'. Choose float32, float16, bfloat16, int8 or int4.",
                   name);
}

std::vector<std::string> wire_type_names() {
  std::vector<std::string> names = dtype_names();
  names.insert(names.end(), {"int8", "int4"});
  return names;
}

bool encode(std::span<const float> values, DType type, std::span<float> words) {
  require_sizes(coding_of(type), values.size(), words.size());
  if (type == DType::kFloat32) return round_to(values, type, words);
  auto* halves = reinterpret_cast<std::uint16_t*>(words.data());
  if (values.size() % 2 != 0) std::memset(halves + values.size(), 0, sizeof *halves);
  return HWY_DYNAMIC_DISPATCH(narrow_values)(values, type, halves);
}

bool round_to(std::span<const float> values, DType type, std::span<float> rounded) {
  require_sizes(Coding::kFloat32, values.size(), rounded.size());
  if (type != DType::kFloat32) {
    return HWY_DYNAMIC_DISPATCH(round_values)(values, type, rounded.data());
  }
  narrow(values, type, rounded.data());
  return true;
}

void require_fit(std::span<const float> values, std::string_view what) {
  for (const float value : values) {
    if (!overflows_float16(value)) continue;
    fail(
        "{} holds {:g}, and float16 on the wire ends at {:g}.\n  Use --wire-dtype bfloat16, which "
        "has the range of float32, or a lower --lr if training has diverged.",
        what, value, kLargestFloat16);
  }
}

bool encode_two_bit(std::span<const float> values, float gain, float threshold,
                    std::span<float> residual, std::span<float> words) {
  require_sizes(Coding::kTwoBit, values.size(), words.size());
  require_sizes(Coding::kFloat32, values.size(), residual.size());
  if (HWY_DYNAMIC_DISPATCH(pack_values)(values, gain, threshold, residual.data(), words.data())) {
    return true;
  }
  const std::span<std::byte> bytes = std::as_writable_bytes(words);
  std::ranges::fill(bytes, std::byte{0});
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(residual[i] + gain * values[i]))
      bytes[i / 4] |= std::byte{0x40} >> i % 4 * 2;
  }
  return false;
}

void decode(std::span<const float> words, Coding coding, float threshold, std::span<float> values) {
  require_sizes(coding, values.size(), words.size());
  if (coding == Coding::kFloat32) {
    widen(words.data(), DType::kFloat32, values);
  } else if (coding == Coding::kTwoBit) {
    HWY_DYNAMIC_DISPATCH(unpack_values)(words.data(), threshold, values);
  } else {
    HWY_DYNAMIC_DISPATCH(widen_values)
    (reinterpret_cast<const std::uint16_t*>(words.data()), static_cast<DType>(coding), values);
  }
}

}  // namespace paceline
#endif
