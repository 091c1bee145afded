#pragma once

#include <cstdint>
#include <vector>

#include "worker/data/image/image_format.h"
#include "worker/data/image/orientation.h"
#include "worker/data/image/pixels.h"

namespace paceline {

// What a decoder knows of an image besides its pixels.
struct ImageTraits {
  Orientation orientation;
  bool lossy = false;           // as JPEG is
  bool sixteen_bits = false;    // in each channel, before they were scaled to 8
  bool within_12_bits = false;  // of those sixteen; Raster::finish() finds that out
};

// Receives one whole image after another from decoders, in memory that it keeps.
class Raster {
 public:
  explicit Raster(std::uint64_t most_pixels = kMaxImagePixels) : most_pixels_(most_pixels) {}

  // Black rows for a decoder to fill, with nothing between them. The channels are grey, grey and
  // alpha, RGB, or RGB and alpha. Throws as check_image_size does, before it allocates.
  MutablePixels start(std::uint64_t width, std::uint64_t height, int channels,
                      const ImageTraits& traits = {});

  // The image as grey or RGB, until the next start(). Alpha is dropped, unless that would leave
  // only black or only white: such a picture is drawn on the other of the two.
  Pixels finish();

  const ImageTraits& traits() const { return traits_; }

 private:
  std::uint64_t most_pixels_;
  std::vector<std::uint8_t> bytes_;
  Size size_;
  int channels_ = 0;
  ImageTraits traits_;
};

// `value` of `most`, as the nearest in 255.
constexpr std::uint8_t scale_to_byte(std::uint64_t value, std::uint64_t most) {
  return static_cast<std::uint8_t>((value * 255 + most / 2) / most);
}

}  // namespace paceline
