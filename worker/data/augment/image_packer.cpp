#include "worker/data/augment/image_packer.h"

#include <algorithm>
#include <string_view>

#include "worker/data/augment/augmentation.h"
#include "worker/data/image/image_format.h"
#include "worker/data/image/jpeg_encoder.h"
#include "worker/data/image/png_encoder.h"

namespace paceline {

std::span<const std::uint8_t> ImagePacker::prepare(std::span<const std::uint8_t> file) {
  const Size image = decoder_.open(file);
  const std::string_view format = image_format(file);
  const Resizing resizing = plan(image);
  if (resizing.output != image || !decoder_.traits().orientation.is_upright() ||
      (format != "JPEG" && format != "PNG")) {
    return encode(image);
  }
  // A thumbnail costs least, and shows as well that every byte decodes.
  render({resizing.box, {1, 1}}, 1);
  return file;
}

std::span<const std::uint8_t> ImagePacker::prepare(std::span<const std::uint8_t> pixels,
                                                   ImageShape shape) {
  return encode(decoder_.open(pixels, shape));
}

Resizing ImagePacker::plan(Size image) const {
  const int shorter = std::min(image.width, image.height);
  const Size crop = options_.centre_crop ? Size{shorter, shorter} : image;
  const bool shrinks = options_.resize > 0 && shorter > options_.resize;
  const int left = (image.width - crop.width) / 2;
  const int top = (image.height - crop.height) / 2;
  return {{1.0 * left, 1.0 * top, 1.0 * crop.width, 1.0 * crop.height},
          shrinks ? with_shorter_side(crop, options_.resize) : crop};
}

Pixels ImagePacker::render(const Resizing& resizing, int channels) {
  const Size size = resizing.output;
  pixels_.resize(ImageShape{channels, size.height, size.width}.size());
  decoder_.render(resizing, MutablePixels::packed(pixels_.data(), size, channels), false);
  return Pixels::packed(pixels_.data(), size, channels);
}

std::span<const std::uint8_t> ImagePacker::encode(Size image) {
  const Resizing resizing = plan(image);
  if (resizing.output == image && !decoder_.traits().lossy) {
    compress_png(render(resizing, decoder_.is_lossless_grey() ? 1 : 3), encoded_);
  } else {
    compress_jpeg(render(resizing, 3), options_.quality, encoded_);
  }
  return encoded_;
}

}  // namespace paceline
