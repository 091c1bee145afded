#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "worker/data/image/geometry.h"

namespace paceline {

// Borrowed rows of 8-bit pixels with interleaved channels.
template <typename Byte>
struct BasicPixels {
  Byte* data = nullptr;
  int width = 0;
  int height = 0;
  int channels = 0;
  std::size_t stride = 0;  // bytes from one row to the next

  // Rows with nothing between them.
  static BasicPixels packed(Byte* data, Size size, int channels) {
    return {data, size.width, size.height, channels,
            static_cast<std::size_t>(size.width) * channels};
  }

  Byte* row(int y) const { return data + y * stride; }
  std::size_t row_bytes() const { return static_cast<std::size_t>(width) * channels; }

  BasicPixels part(Rect rect) const {
    return {row(rect.y) + static_cast<std::size_t>(rect.x) * channels, rect.width, rect.height,
            channels, stride};
  }
};

using Pixels = BasicPixels<const std::uint8_t>;
using MutablePixels = BasicPixels<std::uint8_t>;

// Some of an image's pixels, with their place in it.
struct Patch {
  Pixels pixels;
  int x = 0;
  int y = 0;
  Size image;  // of the whole

  static Patch whole(Pixels all) { return {all, 0, 0, {all.width, all.height}}; }

  // `rect` is in the image's coordinates, and lies within the patch.
  Pixels part(Rect rect) const {
    return pixels.part({rect.x - x, rect.y - y, rect.width, rect.height});
  }
};

// `from`, which is grey, RGB or CMYK inverted as in JPEG files, as grey (1 channel) or RGB (3).
// The result is `from` itself, or lies in `buffer`.
Pixels with_channels(Pixels from, int channels, std::vector<std::uint8_t>& buffer);

// Both have the same size and channels.
void copy_pixels(Pixels from, MutablePixels to, bool mirror);

}  // namespace paceline
