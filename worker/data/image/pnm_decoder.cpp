#include "worker/data/image/pnm_decoder.h"

#include <algorithm>
#include <charconv>
#include <string_view>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_metadata.h"

namespace paceline {
namespace {

class PnmReading {
 public:
  explicit PnmReading(std::span<const std::uint8_t> file) : unread_(as_chars(file)) {
    // P1 to P3 are a bitmap, grey and RGB in text, and P4 to P6 the same in binary.
    const int kind = take(2)[1] - '1';
    is_text_ = kind < 3;
    is_bitmap_ = kind % 3 == 0;
    channels_ = kind % 3 == 2 ? 3 : 1;
    width_ = number();
    height_ = number();
    most_ = is_bitmap_ ? 1 : number();
    check_image_size(width_, height_);
    if (most_ == 0 || most_ > 65535) fail<DamagedData>("a PNM's values cannot run up to {}", most_);
    if (is_text_) return;
    skip_comment();
    take(1);
  }

  void read(Raster& raster) {
    const std::size_t row_values = std::size_t{width_} * channels_;
    const std::size_t row_bytes = is_text_     ? row_values
                                  : is_bitmap_ ? (row_values + 7) / 8
                                               : row_values * (most_ > 255 ? 2 : 1);
    require(row_bytes * height_);
    const MutablePixels to =
        raster.start(width_, height_, channels_, {.sixteen_bits = most_ == 65535});
    for (int y = 0; y < to.height; ++y) {
      std::uint8_t* out = to.row(y);
      if (is_text_) {
        for (std::size_t i = 0; i < row_values; ++i) out[i] = shade(number(is_bitmap_));
      } else if (const std::string_view row = take(row_bytes); most_ == 255) {
        std::ranges::copy(row, out);
      } else {
        for (std::size_t i = 0; i < row_values; ++i) out[i] = shade(binary_value(row, i));
      }
    }
  }

 private:
  static constexpr std::string_view kSpace = " \t\n\v\f\r";

  void require(std::size_t count) const {
    if (count > unread_.size()) fail<DamagedData>("the PNM is cut short");
  }

  std::string_view take(std::size_t count) {
    require(count);
    const std::string_view taken = unread_.substr(0, count);
    unread_.remove_prefix(count);
    return taken;
  }

  void skip_comment() {
    if (unread_.starts_with('#')) take(unread_.find_first_of("\r\n"));
  }

  // The digits of a bitmap need no space between them.
  std::uint32_t number(bool one_digit = false) {
    do {
      skip_comment();
      take(unread_.find_first_not_of(kSpace));
    } while (unread_.starts_with('#'));
    std::uint32_t value = 0;
    const char* begin = unread_.data();
    const auto [end, error] =
        std::from_chars(begin, begin + (one_digit ? 1 : unread_.size()), value);
    if (error != std::errc()) fail<DamagedData>("the PNM has something else where a number is due");
    take(end - begin);
    return value;
  }

  std::uint32_t binary_value(std::string_view row, std::size_t i) const {
    const auto byte = [&](std::size_t at) { return static_cast<std::uint8_t>(row[at]); };
    if (is_bitmap_) return byte(i / 8) >> (7 - i % 8) & 1;
    return most_ > 255 ? byte(2 * i) << 8 | byte(2 * i + 1) : byte(i);
  }

  // In a bitmap 1 is black.
  std::uint8_t shade(std::uint32_t value) const {
    if (value > most_) fail<DamagedData>("a PNM of values up to {} has {}", most_, value);
    return scale_to_byte(is_bitmap_ ? 1 - value : value, most_);
  }

  std::string_view unread_;
  bool is_text_ = false;
  bool is_bitmap_ = false;
  int channels_ = 0;
  std::uint32_t width_ = 0;
  std::uint32_t height_ = 0;
  std::uint32_t most_ = 0;  // the value of white
};

}  // namespace

void decode_pnm(std::span<const std::uint8_t> file, Raster& raster) {
  PnmReading(file).read(raster);
}

}  // namespace paceline
