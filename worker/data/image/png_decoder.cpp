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
#include "worker/data/image/image_format.h"

namespace paceline {

struct PngDecoder::State {
  png_structp png = nullptr;
  png_infop info = nullptr;
  std::span<const std::uint8_t> unread;
  std::array<char, 200> message{};
  std::vector<std::uint8_t> decoded;
  std::vector<png_bytep> rows;

  [[noreturn]] static void on_error(png_structp png, png_const_charp text) {
    auto& message = static_cast<State*>(png_get_error_ptr(png))->message;
    std::snprintf(message.data(), message.size(), "%s", text);
    png_longjmp(png, 1);
  }

  static void on_warning(png_structp /*png*/, png_const_charp /*text*/) {}

  static void on_read(png_structp png, png_bytep to, std::size_t count) {
    auto& unread = static_cast<State*>(png_get_io_ptr(png))->unread;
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

  void close() { png_destroy_read_struct(&png, &info, nullptr); }
};

PngDecoder::PngDecoder() : state_(std::make_unique<State>()) {}

PngDecoder::~PngDecoder() { state_->close(); }

Size PngDecoder::open(std::span<const std::uint8_t> file) {
  State& state = *state_;
  state.close();
  state.unread = file;
  state.png =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, &state, State::on_error, State::on_warning);
  state.info = png_create_info_struct(state.png);
  if (state.info == nullptr) throw std::bad_alloc();
  state.guarded([&] {
    png_set_read_fn(state.png, &state, State::on_read);
    // The limit on sizes is ours. Text and profiles are not needed, so they are not unpacked.
    png_set_user_limits(state.png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_keep_unknown_chunks(state.png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(state.png, state.info);
  });
  const png_uint_32 width = png_get_image_width(state.png, state.info);
  const png_uint_32 height = png_get_image_height(state.png, state.info);
  check_image_size(width, height);
  return {static_cast<int>(width), static_cast<int>(height)};
}

Pixels PngDecoder::decode() {
  State& state = *state_;
  state.guarded([&] {
    png_set_expand(state.png);
    png_set_scale_16(state.png);
    png_set_strip_alpha(state.png);
    png_set_interlace_handling(state.png);
    png_read_update_info(state.png, state.info);
  });
  const Size size{static_cast<int>(png_get_image_width(state.png, state.info)),
                  static_cast<int>(png_get_image_height(state.png, state.info))};
  const std::size_t stride = png_get_rowbytes(state.png, state.info);
  if (state.decoded.size() < stride * size.height) state.decoded.resize(stride * size.height);
  state.rows.resize(size.height);
  for (int y = 0; y < size.height; ++y) state.rows[y] = &state.decoded[y * stride];
  state.guarded([&] { png_read_image(state.png, state.rows.data()); });
  return Pixels::packed(state.decoded.data(), size, png_get_channels(state.png, state.info));
}

}  // namespace paceline
