#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/image/jpeg_decoder.h"
#include "worker/data/image/raster.h"
#include "worker/data/image/resizer.h"
#include "worker/image_shape.h"

namespace paceline {

// Makes resized parts of stored images, and decodes no more of a JPEG than those need. Callers see
// every image upright, as its EXIF orientation has it. Colour profiles are ignored. For one thread
// at a time. Bad images throw DamagedData, after which the decoder can open the next.
class ImageDecoder {
 public:
  // `most_pixels` is for the images that are decoded whole.
  explicit ImageDecoder(std::uint64_t most_pixels = kMaxImagePixels) : raster_(most_pixels) {}

  // Each returns the upright size. The bytes must last until render() returns. Of a JPEG only the
  // header is read; other files are decoded whole.
  Size open(std::span<const std::uint8_t> file);
  Size open(std::span<const std::uint8_t> pixels, ImageShape shape);

  // Of the open image.
  const ImageTraits& traits() const { return traits_; }
  bool is_lossless_grey() const { return !traits_.lossy && whole_.channels == 1; }

  // Call it once for each open(). `to` has the size of the resizing's part, and is grey or RGB.
  void render(const Resizing& resizing, MutablePixels to, bool mirror);

 private:
  void render_as_stored(const Resizing& resizing, MutablePixels to, bool mirror);

  bool is_jpeg_ = false;
  Size stored_size_;
  ImageTraits traits_;
  Pixels whole_;  // unless it is a JPEG
  JpegDecoder jpeg_;
  Raster raster_;
  Resizer resizer_;
  std::vector<std::uint8_t> converted_;
  std::vector<std::uint8_t> unturned_;
};

}  // namespace paceline
