#include "worker/data/image/jpeg_encoder.h"

#include <cstdlib>

#include "common/base/error.h"
#include "worker/data/image/jpeg_failure.h"

namespace paceline {
namespace {

struct Compression {
  jpeg_compress_struct info{};
  JpegFailure failure;
  unsigned char* bytes = nullptr;
  unsigned long size = 0;

  ~Compression() {
    // Hands over the latest buffer, if a failure came after libjpeg had replaced the first.
    if (info.dest != nullptr) info.dest->term_destination(&info);
    jpeg_destroy_compress(&info);
    std::free(bytes);
  }
};

}  // namespace

void compress_jpeg(Pixels rgb, int quality, std::vector<std::uint8_t>& file) {
  Compression state;
  jpeg_compress_struct& info = state.info;
  state.failure.watch(info);
  const bool done = state.failure.attempt([&] {
    jpeg_create_compress(&info);
    jpeg_mem_dest(&info, &state.bytes, &state.size);
    info.image_width = rgb.width;
    info.image_height = rgb.height;
    info.input_components = 3;
    info.in_color_space = JCS_RGB;
    jpeg_set_defaults(&info);
    jpeg_set_quality(&info, quality, TRUE);
    jpeg_start_compress(&info, TRUE);
    for (int y = 0; y < rgb.height; ++y) {
      auto* row = const_cast<std::uint8_t*>(rgb.row(y));
      jpeg_write_scanlines(&info, &row, 1);
    }
    jpeg_finish_compress(&info);
  });
  if (!done) fail("cannot encode a JPEG ({})", state.failure.message.data());
  file.assign(state.bytes, state.bytes + state.size);
}

}  // namespace paceline
