#include "worker/data/image/bmp_decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

class BmpReading {
 public:
  explicit BmpReading(std::span<const std::uint8_t> file) : file_(file) {
    const std::uint32_t header_bytes = number(kHeaderStart, 4);
    const bool oldest = header_bytes == 12;
    const std::int64_t height = oldest ? number(20, 2) : signed_number(22);
    width_ = oldest ? number(18, 2) : number(18, 4);
    height_ = std::abs(height);
    top_down_ = height < 0;
    bits_ = static_cast<int>(number(oldest ? 24 : 28, 2));
    compression_ = oldest ? kPlain : number(30, 4);
    check_image_size(width_, height_);
    check_variant();

    std::size_t tables_end = kHeaderStart + header_bytes;
    if (bits_ <= 8) {
      tables_end = read_palette(tables_end, oldest ? 0 : number(46, 4), oldest ? 3 : 4);
    } else {
      read_masks(header_bytes);
      if (compression_ == kBitFields) tables_end = std::max<std::size_t>(tables_end, kMasks + 12);
    }
    // Some writers leave the offset of the pixels at zero, or do not count the palette.
    const std::size_t offset = number(10, 4);
    pixels_start_ = offset <= kHeaderStart + header_bytes ? tables_end : offset;
  }

  void read(Raster& raster) const {
    if (compression_ == kRunsOf8Bits || compression_ == kRunsOf4Bits) {
      return read_runs(raster.start(width_, height_, 3));
    }
    // Rows are padded to four bytes, but for the last in some files.
    const std::size_t row_bytes = (width_ * bits_ + 7) / 8;
    const std::size_t stride = (row_bytes + 3) / 4 * 4;
    const std::uint8_t* in = bytes(pixels_start_, stride * (height_ - 1) + row_bytes).data();
    const MutablePixels to = raster.start(width_, height_, masks_[3] == 0 ? 3 : 4);
    for (int y = 0; y < to.height; ++y) read_row(in + y * stride, row(to, y), to.channels);
  }

 private:
  static constexpr std::size_t kHeaderStart = 14;
  static constexpr std::size_t kMasks = 54;
  static constexpr std::uint32_t kPlain = 0;
  static constexpr std::uint32_t kRunsOf8Bits = 1;
  static constexpr std::uint32_t kRunsOf4Bits = 2;
  static constexpr std::uint32_t kBitFields = 3;

  std::span<const std::uint8_t> bytes(std::size_t at, std::size_t count) const {
    if (at + count > file_.size()) fail<DamagedData>("the BMP is cut short");
    return file_.subspan(at, count);
  }

  static std::uint32_t little_endian(std::span<const std::uint8_t> bytes) {
    std::uint32_t value = 0;
    for (std::size_t i = 0; i < bytes.size(); ++i) value |= std::uint32_t{bytes[i]} << 8 * i;
    return value;
  }

  std::uint32_t number(std::size_t at, int count) const { return little_endian(bytes(at, count)); }
  std::int64_t signed_number(std::size_t at) const {
    return static_cast<std::int32_t>(number(at, 4));
  }

  void check_variant() const {
    const bool indexed = bits_ == 1 || bits_ == 2 || bits_ == 4 || bits_ == 8;
    const bool direct = bits_ == 16 || bits_ == 24 || bits_ == 32;
    if ((compression_ == kPlain && (indexed || direct)) || (compression_ == kBitFields && direct) ||
        (compression_ == kRunsOf8Bits && bits_ == 8) ||
        (compression_ == kRunsOf4Bits && bits_ == 4)) {
      return;
    }
    refuse_image_variant(fmt::format("a {}-bit BMP with compression {}", bits_, compression_));
  }

  // Returns where it ends. An index beyond it is black.
  std::size_t read_palette(std::size_t start, std::size_t stated_count, std::size_t entry_bytes) {
    const std::size_t count = stated_count == 0 ? 1U << bits_ : stated_count;
    for (std::size_t i = 0; i < std::min(count, palette_.size()); ++i) {
      // The oldest header has no count, and the pixels may start after fewer entries.
      const std::size_t at = start + i * entry_bytes;
      if (at + 3 <= file_.size()) palette_[i] = {file_[at + 2], file_[at + 1], file_[at]};
    }
    return start + count * entry_bytes;
  }

  void read_masks(std::uint32_t header_bytes) {
    if (compression_ == kBitFields) {
      for (std::size_t c = 0; c < (header_bytes >= 56 ? 4U : 3U); ++c) {
        masks_[c] = number(kMasks + 4 * c, 4);
      }
    }
    if ((masks_[0] | masks_[1] | masks_[2]) != 0) return;
    masks_ = bits_ == 16 ? Masks{0x7C00, 0x3E0, 0x1F} : Masks{0xFF0000, 0xFF00, 0xFF};
  }

  std::uint8_t* row(MutablePixels to, int stored_row) const {
    return to.row(top_down_ ? stored_row : to.height - 1 - stored_row);
  }

  // The first pixel of a byte has its highest bits.
  int index_at(const std::uint8_t* indexes, std::size_t x) const {
    const std::size_t bit = x * bits_;
    return indexes[bit / 8] >> (8 - bits_ - bit % 8) & ((1 << bits_) - 1);
  }

  void read_row(const std::uint8_t* in, std::uint8_t* out, int channels) const {
    const std::size_t step = bits_ / 8;
    for (std::size_t x = 0; x < width_; ++x, out += channels) {
      if (bits_ <= 8) {
        std::ranges::copy(palette_[index_at(in, x)], out);
      } else if (bits_ >= 24 && compression_ == kPlain) {
        std::reverse_copy(in + x * step, in + x * step + 3, out);
      } else {
        const std::uint32_t pixel = little_endian({in + x * step, step});
        for (int c = 0; c < channels; ++c) out[c] = bit_field(pixel, masks_[c]);
      }
    }
  }

  // Rounded down, as in Pillow.
  static std::uint8_t bit_field(std::uint32_t pixel, std::uint32_t mask) {
    return mask == 0 ? 0 : static_cast<std::uint8_t>(std::uint64_t{pixel & mask} * 255 / mask);
  }

  // Pixels that the runs leave out have the palette's first colour.
  void read_runs(MutablePixels to) const {
    enum Escape : std::uint8_t { kEndOfRow, kEndOfImage, kMove };
    for (std::uint8_t* pixel = to.data; pixel != to.row(to.height); pixel += 3) {
      std::ranges::copy(palette_[0], pixel);
    }
    std::size_t at = pixels_start_;
    const auto take = [&](std::size_t count) { return bytes((at += count) - count, count); };
    std::size_t x = 0;
    int y = 0;
    const auto paint = [&](int count, auto index) {
      for (int i = 0; i < count && x < width_; ++i, ++x) {
        std::ranges::copy(palette_[index(i)], row(to, y) + 3 * x);
      }
    };
    while (y < to.height && (y < to.height - 1 || x < width_)) {
      const std::span<const std::uint8_t> code = take(2);
      if (code[0] > 0) {
        paint(code[0], [&](int i) { return index_at(&code[1], i % (8 / bits_)); });
      } else if (code[1] == kEndOfRow) {
        x = 0;
        ++y;
      } else if (code[1] == kEndOfImage) {
        return;
      } else if (code[1] == kMove) {
        x += take(1)[0];
        y += take(1)[0];
      } else {
        // So many pixels one by one, padded to two bytes.
        const std::uint8_t* indexes = take((code[1] * bits_ + 15) / 16 * std::size_t{2}).data();
        paint(code[1], [&](int i) { return index_at(indexes, i); });
      }
    }
  }

  using Masks = std::array<std::uint32_t, 4>;  // of red, green, blue and alpha

  std::span<const std::uint8_t> file_;
  std::size_t width_ = 0;
  std::size_t height_ = 0;
  bool top_down_ = false;
  int bits_ = 0;  // of a pixel
  std::uint32_t compression_ = kPlain;
  std::array<std::array<std::uint8_t, 3>, 256> palette_{};
  Masks masks_{};
  std::size_t pixels_start_ = 0;
};

}  // namespace

void decode_bmp(std::span<const std::uint8_t> file, Raster& raster) {
  BmpReading(file).read(raster);
}

}  // namespace paceline
