#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/data/image/image_decoder.h"

namespace paceline {

struct ImageOptions {
  int resize = 0;            // the longest that the shorter side may be; 0: any
  bool centre_crop = false;  // to a square, before that
  int quality = 95;          // of the JPEG of an image that was changed
};

// Prepares image files for storing. For one thread at a time.
class ImagePacker {
 public:
  explicit ImagePacker(const ImageOptions& options) : options_(options) {}

  // `file` itself if the options leave it as it is, or else a JPEG that lasts until the next call.
  // It decodes either way, and throws DamagedData.
  std::span<const std::uint8_t> prepare(std::span<const std::uint8_t> file);

 private:
  ImageOptions options_;
  ImageDecoder decoder_;
  std::vector<std::uint8_t> pixels_;
  std::vector<std::uint8_t> encoded_;
};

}  // namespace paceline
