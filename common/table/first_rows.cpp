#include "common/table/first_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <numbers>

#include "common/base/random.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/table/first_rows.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

// Only operations that IEEE 754 defines to the last bit, and none fused: the logarithm, the sine
// and the cosine are power series. The compiler vectorises them for each of Highway's targets.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {

// A block of values comes from as many random words, in two halves.
constexpr std::size_t kPairs = 8;
using Words = std::array<std::uint32_t, 2 * kPairs>;
using Block = std::array<float, 2 * kPairs>;

// In (-1, 1), from the upper 24 bits.
HWY_INLINE float symmetric(std::uint32_t word) {
  return (static_cast<float>(static_cast<std::int32_t>(word) >> 8) + 0.5F) * 0x1p-23F;
}

// -log(u), for a u in (0, 1] from the upper 31 bits.
HWY_INLINE float exponential(std::uint32_t word) {
  const float u = (static_cast<float>(static_cast<std::int32_t>(word >> 1)) + 0.5F) * 0x1p-31F;
  // u = m * 2^exponent, with m between sqrt(1/2) and sqrt(2).
  const auto bits = std::bit_cast<std::int32_t>(u);
  const std::int32_t exponent = (bits - std::bit_cast<std::int32_t>(0.70710678F)) >> 23;
  const auto m = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float s = (m - 1) / (m + 1);
  const float z = s * s;
  const float log_m = s * (2 + z * (2.0F / 3 + z * (2.0F / 5 + z * (2.0F / 7 + z * (2.0F / 9)))));
  return static_cast<float>(-exponent) * std::numbers::ln2_v<float> - log_m;
}

HWY_INLINE float flip_if_odd(float value, std::uint32_t word) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(value) ^ (word << 31));
}

// Box and Muller's method. The angle is pi/4 + x, in the first quadrant, and two bits give signs.
HWY_INLINE void normal_block(const Words& words, float scale, Block& block) {
#pragma GCC unroll 1
  for (std::size_t i = 0; i < kPairs; ++i) {
    const std::uint32_t turn = words[kPairs + i];
    const float x = symmetric(turn) * (std::numbers::pi_v<float> / 4);
    const float z = x * x;
    const float sine = x * (1 - z * (1.0F / 6 - z * (1.0F / 120 - z * (1.0F / 5040))));
    const float cosine = 1 - z * (0.5F - z * (1.0F / 24 - z * (1.0F / 720 - z * (1.0F / 40320))));
    const float radius = scale * std::sqrt(exponential(words[i]));
    block[i] = flip_if_odd(radius * (cosine - sine), turn);
    block[kPairs + i] = flip_if_odd(radius * (cosine + sine), turn >> 1);
  }
}

void draw_row(const FirstRows& first, std::uint64_t id, std::span<float> row) {
  std::uint64_t state = derive_seed(first.seed, id);
  const float scale = first.scale;
  for (std::size_t done = 0; done < row.size(); done += 2 * kPairs) {
    Words words;
#pragma GCC unroll 1
    for (std::size_t i = 0; i < kPairs; ++i) {
      const std::uint64_t bits = scramble(state + (i + 1) * kRandomStride);
      words[i] = static_cast<std::uint32_t>(bits >> 32);
      words[kPairs + i] = static_cast<std::uint32_t>(bits);
    }
    state += kPairs * kRandomStride;
    Block block;
    if (first.kind == FirstRows::Kind::kNormal) {
      normal_block(words, scale, block);
    } else {
      for (std::size_t i = 0; i < block.size(); ++i) block[i] = scale * symmetric(words[i]);
    }
    if (row.size() - done >= block.size()) {
      std::copy_n(block.begin(), block.size(), &row[done]);
    } else {
      std::copy_n(block.begin(), row.size() - done, &row[done]);
    }
  }
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(draw_row);

void make_first_row(const FirstRows& first, std::uint64_t id, std::span<float> row) {
  if (first.kind == FirstRows::Kind::kZeros) {
    std::ranges::fill(row, 0.0F);
  } else {
    HWY_DYNAMIC_DISPATCH(draw_row)(first, id, row);
  }
}

}  // namespace paceline
#endif
