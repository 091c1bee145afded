#pragma once

// Vectorised passes over packed pixels, which are grey (1 channel) or RGB (3).

#include <array>
#include <cstdint>
#include <span>

namespace paceline {

// In fixed point. A value becomes own * value + grey * its pixel's grey + its channel's offset,
// rounded and held within 0 to 255.
struct ColourMap {
  static constexpr int kBits = 12;
  static constexpr std::int32_t kOne = 1 << kBits;

  std::int32_t own = kOne;
  std::int32_t grey = 0;
  std::array<std::int32_t, 3> offsets{};
};

void map_colours(const ColourMap& map, std::span<std::uint8_t> pixels, int channels);

double mean_grey(std::span<const std::uint8_t> pixels, int channels);

}  // namespace paceline
