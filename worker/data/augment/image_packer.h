#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/image/image_decoder.h"

namespace paceline {

struct ImageOptions {
  int resize = 0;            // the longest that the shorter side may be; 0: any
  bool centre_crop = false;  // to a square, before that
  int quality = 95;  // of the JPEG of an image that is resized, or lossy and not stored as it is
};

// Prepares image files for storing. For one thread at a time.
class ImagePacker {
 public:
  explicit ImagePacker(const ImageOptions& options) : options_(options) {}

  // A JPEG or a PNG whose pixels are stored upright, since readers of records differ on other
  // formats and on EXIF. It is `file` itself if that is one, and the options leave it as it is.
  // Otherwise it lasts until the next call, and is a PNG only for a lossless image at its own size.
  // It decodes either way, and throws DamagedData.
  std::span<const std::uint8_t> prepare(std::span<const std::uint8_t> file);
  std::span<const std::uint8_t> prepare(std::span<const std::uint8_t> pixels, ImageShape shape);

 private:
  Resizing plan(Size image) const;
  Pixels render(const Resizing& resizing, int channels);
  std::span<const std::uint8_t> encode(Size image);

  ImageOptions options_;
  ImageDecoder decoder_;
  std::vector<std::uint8_t> pixels_;
  std::vector<std::uint8_t> encoded_;
};

}  // namespace paceline
