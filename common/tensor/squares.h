#pragma once

// The order in which the squares of a gradient are added, on servers and on devices. The square of
// a float is exact in a double, and no sum of them overflows there. So the order alone fixes the
// bits, and a sum is finite exactly if all its values are.

#include <cstddef>
#include <numeric>
#include <span>

namespace paceline {

// Values are taken in blocks of this many, each by itself.
inline constexpr std::size_t kSquareBlock = 16384;
// Value i of a block goes to partial sum i % kPartialSquares.
inline constexpr std::size_t kPartialSquares = 32;

constexpr std::size_t count_square_blocks(std::size_t values) {
  return (values + kSquareBlock - 1) / kSquareBlock;
}

// A block's sum.
inline double add_partial_squares(std::span<const double, kPartialSquares> partials) {
  return std::accumulate(partials.begin(), partials.end(), 0.0);
}

}  // namespace paceline
