#include "worker/data/augment/colour_kernel.h"

#include <algorithm>
#include <cstddef>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/data/augment/colour_kernel.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

// Plain loops over integers, which the compiler vectorises for each instruction set.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {

// ITU-R 601.
HWY_INLINE std::int32_t grey_of(const std::uint8_t* rgb) {
  return static_cast<std::uint16_t>(77 * rgb[0] + 150 * rgb[1] + 29 * rgb[2] + 128) >> 8;
}

HWY_INLINE std::uint8_t to_byte(std::int32_t fixed) {
  const std::int32_t value = (fixed + ColourMap::kOne / 2) >> ColourMap::kBits;
  return static_cast<std::uint8_t>(HWY_MIN(HWY_MAX(value, 0), 255));
}

void map_pixels(ColourMap map, std::uint8_t* HWY_RESTRICT values, std::size_t count, int channels) {
  const auto [red, green, blue] = map.offsets;
  const std::int32_t own = map.own;
  const std::int32_t grey = map.grey;
  if (channels == 1) {
    for (std::size_t i = 0; i < count; ++i) values[i] = to_byte((own + grey) * values[i] + red);
    return;
  }
  for (std::size_t i = 0; i < count; ++i) {
    std::uint8_t* pixel = values + 3 * i;
    const std::int32_t shared = grey * grey_of(pixel);
    pixel[0] = to_byte(own * pixel[0] + shared + red);
    pixel[1] = to_byte(own * pixel[1] + shared + green);
    pixel[2] = to_byte(own * pixel[2] + shared + blue);
  }
}

std::uint64_t sum_greys(const std::uint8_t* values, std::size_t count, int channels) {
  std::uint64_t sum = 0;
  if (channels == 1) {
    for (std::size_t i = 0; i < count; ++i) sum += values[i];
  } else {
    for (std::size_t i = 0; i < count; ++i) sum += grey_of(values + 3 * i);
  }
  return sum;
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(map_pixels);
HWY_EXPORT(sum_greys);

void map_colours(const ColourMap& map, std::span<std::uint8_t> pixels, int channels) {
  HWY_DYNAMIC_DISPATCH(map_pixels)(map, pixels.data(), pixels.size() / channels, channels);
}

double mean_grey(std::span<const std::uint8_t> pixels, int channels) {
  const std::size_t count = pixels.size() / channels;
  return static_cast<double>(HWY_DYNAMIC_DISPATCH(sum_greys)(pixels.data(), count, channels)) /
         static_cast<double>(count);
}

}  // namespace paceline
#endif
