#include "worker/data/image/png_decoder.h"

#include <png.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <new>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_metadata.h"

namespace paceline {
namespace {

struct PngReading {
  std::span<const std::uint8_t> unread;
  std::array<char, 200> message{};
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
  png_infop info = png_create_info_struct(png);

  ~PngReading() { png_destroy_read_struct(&png, &info, nullptr); }

  [[noreturn]] static void on_error(png_structp png, png_const_charp text) {
    auto& message = static_cast<PngReading*>(png_get_error_ptr(png))->message;
    std::snprintf(message.data(), message.size(), "%s", text);
    png_longjmp(png, 1);
  }

  static void on_warning(png_structp /*png*/, png_const_charp /*text*/) {}

  static void on_read(png_structp png, png_bytep to, std::size_t count) {
    auto& unread = static_cast<PngReading*>(png_get_io_ptr(png))->unread;
    if (count > unread.size()) png_error(png, "it is cut short");
    std::copy_n(unread.begin(), count, to);
    unread = unread.subspan(count);
  }

  // Runs calls into libpng. A failure jumps out of them, so they hold nothing with a destructor.
  template <typename Calls>
  void guarded(Calls calls) {
    if (setjmp(png_jmpbuf(png)) != 0)
      fail<DamagedData>("the PNG cannot be decoded ({})", message.data());
    calls();
  }
};

}  // namespace

void decode_png(std::span<const std::uint8_t> file, Raster& raster) {
  PngReading reading{file};
  if (reading.info == nullptr) throw std::bad_alloc();
  png_structp png = reading.png;
  png_infop info = reading.info;
  reading.guarded([&] {
    png_set_read_fn(png, &reading, PngReading::on_read);
    // The limit on sizes is ours. Text and profiles are not needed, so they are not unpacked.
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png, info);
  });
  const png_uint_32 width = png_get_image_width(png, info);
  const png_uint_32 height = png_get_image_height(png, info);
  // The next calls allocate rows.
  check_image_size(width, height);
  const ImageTraits traits{.orientation = png_orientation(file),
                           .sixteen_bits = png_get_bit_depth(png, info) == 16};
  reading.guarded([&] {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_interlace_handling(png);
    png_read_update_info(png, info);
  });
  const MutablePixels pixels = raster.start(width, height, png_get_channels(png, info), traits);
  std::vector<png_bytep> rows(height);
  for (int y = 0; y < pixels.height; ++y) rows[y] = pixels.row(y);
  reading.guarded([&] { png_read_image(png, rows.data()); });
}

}  // namespace paceline
