#include "worker/data/image/png_encoder.h"

#include <png.h>

#include "common/base/error.h"

namespace paceline {

void compress_png(Pixels pixels, std::vector<std::uint8_t>& file) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = pixels.width;
  image.height = pixels.height;
  image.format = pixels.channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB;
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  file.resize(size);
  if (png_image_write_to_memory(&image, file.data(), &size, 0, pixels.data,
                                static_cast<png_int_32>(pixels.stride), nullptr) == 0) {
    fail("cannot encode a PNG ({})", image.message);
  }
  file.resize(size);
}

}  // namespace paceline
