#include "worker/data/augment/image_packer.h"

#include <algorithm>

#include "worker/data/augment/augmentation.h"
#include "worker/data/image/jpeg_encoder.h"

namespace paceline {

std::span<const std::uint8_t> ImagePacker::prepare(std::span<const std::uint8_t> file) {
  const Size stored = decoder_.open(file);
  const int shorter = std::min(stored.width, stored.height);
  const Size crop = options_.centre_crop ? Size{shorter, shorter} : stored;
  const bool shrinks = options_.resize > 0 && shorter > options_.resize;
  const Size packed = shrinks ? with_shorter_side(crop, options_.resize) : crop;

  // A thumbnail costs least, and shows as well that every byte decodes.
  const bool changed = packed != stored;
  const Size output = changed ? packed : Size{1, 1};
  const int channels = changed ? 3 : 1;
  pixels_.resize(ImageShape{channels, output.height, output.width}.size());
  const int left = (stored.width - crop.width) / 2;
  const int top = (stored.height - crop.height) / 2;
  decoder_.render({{1.0 * left, 1.0 * top, 1.0 * crop.width, 1.0 * crop.height}, output},
                  MutablePixels::packed(pixels_.data(), output, channels), false);
  if (!changed) return file;
  compress_jpeg(Pixels::packed(pixels_.data(), output, channels), options_.quality, encoded_);
  return encoded_;
}

}  // namespace paceline
