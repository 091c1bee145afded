#include "worker/data/image/pixels.h"

#include <algorithm>
#include <array>

namespace paceline {
namespace {

using Rgb = std::array<std::uint8_t, 3>;

Rgb to_rgb(const std::uint8_t* pixel, int channels) {
  if (channels == 1) return {pixel[0], pixel[0], pixel[0]};
  if (channels == 3) return {pixel[0], pixel[1], pixel[2]};
  const auto darken = [&](int c) {
    return static_cast<std::uint8_t>((pixel[c] * pixel[3] + 127) / 255);
  };
  return {darken(0), darken(1), darken(2)};
}

// ITU-R 601, as JPEG and Pillow have it.
std::uint8_t to_grey(Rgb rgb) {
  return static_cast<std::uint8_t>((19595 * rgb[0] + 38470 * rgb[1] + 7471 * rgb[2] + 32768) >> 16);
}

}  // namespace

Pixels with_channels(Pixels from, int channels, std::vector<std::uint8_t>& buffer) {
  if (from.channels == channels) return from;
  buffer.resize(static_cast<std::size_t>(from.width) * from.height * channels);
  std::uint8_t* out = buffer.data();
  for (int y = 0; y < from.height; ++y) {
    const std::uint8_t* in = from.row(y);
    for (int x = 0; x < from.width; ++x, in += from.channels) {
      const Rgb rgb = to_rgb(in, from.channels);
      if (channels == 1) {
        *out++ = to_grey(rgb);
      } else {
        out = std::copy(rgb.begin(), rgb.end(), out);
      }
    }
  }
  return Pixels::packed(buffer.data(), {from.width, from.height}, channels);
}

void copy_pixels(Pixels from, MutablePixels to, bool mirror) {
  const std::size_t bytes = from.row_bytes();
  for (int y = 0; y < from.height; ++y) {
    const std::uint8_t* in = from.row(y);
    std::uint8_t* out = to.row(y);
    if (!mirror) {
      std::copy_n(in, bytes, out);
    } else if (from.channels == 1) {
      std::reverse_copy(in, in + bytes, out);
    } else {
      for (std::size_t i = 0; i < bytes; i += 3) std::copy_n(in + bytes - 3 - i, 3, out + i);
    }
  }
}

}  // namespace paceline
