#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/image/jpeg_decoder.h"
#include "worker/data/image/png_decoder.h"
#include "worker/data/image/resizer.h"
#include "worker/image_shape.h"

namespace paceline {

// Makes resized parts of stored images, and decodes no more than those need. Pixels are taken as
// they are stored: EXIF orientation and colour profiles are ignored. For one thread at a time.
// Bad images throw DamagedData.
class ImageDecoder {
 public:
  // Each reads at most a header. The bytes must last until render() returns.
  Size open(std::span<const std::uint8_t> file);
  Size open(std::span<const std::uint8_t> pixels, ImageShape shape);

  // Call it once for each open(). `to` has the size of the resizing's part, and is grey or RGB.
  void render(const Resizing& resizing, MutablePixels to, bool mirror);

 private:
  enum class Kind : std::uint8_t { kRaw, kJpeg, kPng };

  Kind kind_ = Kind::kRaw;
  Size size_;
  Pixels raw_;
  JpegDecoder jpeg_;
  PngDecoder png_;
  Resizer resizer_;
  std::vector<std::uint8_t> converted_;
};

}  // namespace paceline
