#include "worker/data/image/tiff_decoder.h"

#include <fmt/format.h>
#include <tiffio.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <memory>
#include <new>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_metadata.h"

namespace paceline {
namespace {

// libtiff's handle on a file in memory, at its first page.
class TiffFile {
 public:
  explicit TiffFile(std::span<const std::uint8_t> file) : file_(file) {
    // A few messages pass a handle's own handlers by, and would go to standard error.
    [[maybe_unused]] static const auto silenced =
        std::array{TIFFSetErrorHandler(nullptr), TIFFSetWarningHandler(nullptr)};
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    if (!options) throw std::bad_alloc();
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kMostBlockBytes);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, this);
    tiff_.reset(TIFFClientOpenExt(
        "TIFF", "rm", this, on_read, [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; },
        on_seek, [](thandle_t) { return 0; },
        [](thandle_t self) -> toff_t { return static_cast<TiffFile*>(self)->file_.size(); },
        nullptr, nullptr, options.get()));
    if (!tiff_) check(false);
    // Those so far were about tags that libtiff did without.
    error_ = {};
  }

  TIFF* get() const { return tiff_.get(); }

  // `Value` is the type that libtiff has for the tag. Zero if it is absent and has no default.
  template <typename Value>
  Value field(std::uint32_t tag) const {
    Value value{};
    TIFFGetFieldDefaulted(get(), tag, &value);
    return value;
  }

  template <typename Count, typename Value>
  std::span<const Value> array_field(std::uint32_t tag) const {
    Count count = 0;
    const Value* values = nullptr;
    TIFFGetField(get(), tag, &count, &values);
    return {values, count};
  }

  // Some codecs report an error, make up pixels and succeed.
  void check(bool succeeded) const {
    if (succeeded && error_[0] == 0) return;
    fail<DamagedData>("the TIFF cannot be decoded ({})",
                      error_[0] != 0 ? error_.data() : "it is cut short or corrupt");
  }

 private:
  // Enough for the largest image in one strip.
  static constexpr tmsize_t kMostBlockBytes = 1 << 30;

  static tmsize_t on_read(thandle_t handle, void* to, tmsize_t wanted) {
    TiffFile& self = *static_cast<TiffFile*>(handle);
    if (self.position_ >= self.file_.size()) return 0;
    const std::size_t count = std::min<std::size_t>(wanted, self.file_.size() - self.position_);
    std::copy_n(&self.file_[self.position_], count, static_cast<std::uint8_t*>(to));
    self.position_ += count;
    return static_cast<tmsize_t>(count);
  }

  static toff_t on_seek(thandle_t handle, toff_t offset, int whence) {
    TiffFile& self = *static_cast<TiffFile*>(handle);
    if (whence != SEEK_SET) offset += whence == SEEK_CUR ? self.position_ : self.file_.size();
    return self.position_ = offset;
  }

  [[gnu::format(printf, 4, 0)]] static int on_error(TIFF* /*tiff*/, void* handle,
                                                    const char* /*module*/, const char* format,
                                                    va_list values) {
    auto& error = static_cast<TiffFile*>(handle)->error_;
    if (error[0] == 0) std::vsnprintf(error.data(), error.size(), format, values);
    return 1;
  }

  std::span<const std::uint8_t> file_;
  toff_t position_ = 0;
  std::array<char, 200> error_{};
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

// How a page's pixels are stored.
struct TiffLayout {
  explicit TiffLayout(const TiffFile& tiff)
      : width(tiff.field<std::uint32_t>(TIFFTAG_IMAGEWIDTH)),
        height(tiff.field<std::uint32_t>(TIFFTAG_IMAGELENGTH)),
        tiled(TIFFIsTiled(tiff.get()) != 0),
        block_width(tiled ? tiff.field<std::uint32_t>(TIFFTAG_TILEWIDTH) : width),
        block_height(tiled ? tiff.field<std::uint32_t>(TIFFTAG_TILELENGTH)
                           : std::min(tiff.field<std::uint32_t>(TIFFTAG_ROWSPERSTRIP), height)),
        bits(tiff.field<std::uint16_t>(TIFFTAG_BITSPERSAMPLE)),
        samples(tiff.field<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL)),
        in_planes(tiff.field<std::uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE),
        photometric(tiff.field<std::uint16_t>(TIFFTAG_PHOTOMETRIC)) {
    const auto extras = tiff.array_field<std::uint16_t, std::uint16_t>(TIFFTAG_EXTRASAMPLES);
    if (!extras.empty() && samples > colours()) first_extra = extras.front();
  }

  bool is_grey() const {
    return photometric == PHOTOMETRIC_MINISBLACK || photometric == PHOTOMETRIC_MINISWHITE;
  }
  int colours() const { return is_grey() ? 1 : 3; }
  int channels() const { return colours() + (first_extra == EXTRASAMPLE_UNSPECIFIED ? 0 : 1); }

  // Grey or RGB in whole bytes.
  bool is_plain() const {
    return (is_grey() || photometric == PHOTOMETRIC_RGB) && (bits == 8 || bits == 16) &&
           samples >= colours();
  }

  std::uint32_t width;
  std::uint32_t height;
  bool tiled;
  std::uint32_t block_width;  // of a tile or a strip
  std::uint32_t block_height;
  int bits;
  int samples;  // in a pixel
  bool in_planes;
  int photometric;
  int first_extra = EXTRASAMPLE_UNSPECIFIED;
};

void check_tiff_variant(const TiffFile& tiff, const TiffLayout& layout) {
  // The first page of such a file is a small preview.
  if ((tiff.field<std::uint32_t>(TIFFTAG_SUBFILETYPE) & FILETYPE_REDUCEDIMAGE) != 0 &&
      !tiff.array_field<std::uint16_t, std::uint64_t>(TIFFTAG_SUBIFD).empty()) {
    throw UnsupportedImage(why_not_decoded("camera raw"));
  }
  // Wheels and bundles do not carry the library for JBIG, which is under the GPL.
  if (const auto scheme = tiff.field<std::uint16_t>(TIFFTAG_COMPRESSION);
      scheme == COMPRESSION_JBIG || TIFFIsCODECConfigured(scheme) == 0) {
    refuse_image_variant(fmt::format("a TIFF with compression scheme {}", scheme));
  }
  if (const auto format = tiff.field<std::uint16_t>(TIFFTAG_SAMPLEFORMAT);
      format != SAMPLEFORMAT_UINT && format != SAMPLEFORMAT_VOID) {
    refuse_image_variant("a TIFF of signed or floating-point numbers");
  }
  constexpr int kMostSamples = 6;
  if (layout.samples > (layout.is_grey() ? layout.channels() : kMostSamples)) {
    fail<UnsupportedImage>(
        "it is a TIFF with {} bands, and not grey or RGB; choose one or three, as with "
        "`gdal_translate -b 1 -ot Byte -scale IN OUT.png`",
        layout.samples);
  }
  if (std::array<char, 1024> reason{};
      !layout.is_plain() && TIFFRGBAImageOK(tiff.get(), reason.data()) == 0) {
    refuse_image_variant(fmt::format("a TIFF of {}-bit samples with photometric interpretation {}",
                                     layout.bits, layout.photometric));
  }
  // A tile may be larger than its image, but not so as to take memory out of proportion.
  const std::uint64_t block = std::uint64_t{layout.block_width} * layout.block_height;
  if (block == 0 || block > std::max(2ULL * layout.width * layout.height, 4096ULL * 4096)) {
    fail<DamagedData>("a TIFF of {}x{} has tiles or strips of {}x{}", layout.width, layout.height,
                      layout.block_width, layout.block_height);
  }
}

Orientation tiff_orientation(const TiffFile& tiff) {
  if (std::uint16_t number = 0; TIFFGetField(tiff.get(), TIFFTAG_ORIENTATION, &number) != 0) {
    return Orientation::from_exif(number);
  }
  const auto xmp = tiff.array_field<std::uint32_t, std::uint8_t>(TIFFTAG_XMLPACKET);
  return ImageMetadata{.xmp = as_chars(xmp)}.orientation();
}

// Fills `to` from a decoded tile or strip, whose samples start at channel `plane`.
template <typename Sample>
void copy_tiff_block(const Sample* block, const TiffLayout& layout, int plane, MutablePixels to) {
  const std::size_t step = layout.in_planes ? 1 : layout.samples;
  const int count = layout.in_planes ? 1 : to.channels;
  for (int y = 0; y < to.height; ++y) {
    const Sample* in = block + step * layout.block_width * y;
    std::uint8_t* out = to.row(y) + plane;
    for (int x = 0; x < to.width; ++x) {
      for (int c = 0; c < count; ++c) {
        out[x * to.channels + c] = scale_to_byte(in[x * step + c], Sample(~Sample{0}));
      }
    }
  }
}

template <typename Sample>
void read_tiff_blocks(const TiffFile& tiff, const TiffLayout& layout, MutablePixels to) {
  TIFF* const handle = tiff.get();
  const std::size_t row = std::size_t{layout.block_width} * (layout.in_planes ? 1 : layout.samples);
  std::vector<Sample> block(row * layout.block_height);
  for (int plane = 0; plane < (layout.in_planes ? to.channels : 1); ++plane) {
    for (std::uint32_t y = 0; y < layout.height; y += layout.block_height) {
      for (std::uint32_t x = 0; x < layout.width; x += layout.block_width) {
        const Rect place{static_cast<int>(x), static_cast<int>(y),
                         static_cast<int>(std::min(layout.block_width, layout.width - x)),
                         static_cast<int>(std::min(layout.block_height, layout.height - y))};
        const auto room = static_cast<tmsize_t>(block.size() * sizeof(Sample));
        const tmsize_t read =
            layout.tiled ? TIFFReadEncodedTile(handle, TIFFComputeTile(handle, x, y, 0, plane),
                                               block.data(), room)
                         : TIFFReadEncodedStrip(handle, TIFFComputeStrip(handle, y, plane),
                                                block.data(), room);
        tiff.check(read >= static_cast<tmsize_t>(row * place.height * sizeof(Sample)));
        copy_tiff_block(block.data(), layout, plane, to.part(place));
      }
    }
  }
}

// Makes zero black, and the colours independent of alpha.
void normalise_tiff_colours(const TiffLayout& layout, MutablePixels pixels) {
  const bool inverted = layout.photometric == PHOTOMETRIC_MINISWHITE;
  const bool multiplied = layout.first_extra == EXTRASAMPLE_ASSOCALPHA;
  if (!inverted && !multiplied) return;
  const int colours = layout.colours();
  for (std::uint8_t* pixel = pixels.data; pixel != pixels.row(pixels.height);
       pixel += pixels.channels) {
    const std::uint8_t alpha = multiplied ? pixel[colours] : 255;
    for (std::uint8_t& value : std::span(pixel, colours)) {
      value = alpha == 0 ? 0 : scale_to_byte(std::min(value, alpha), alpha);
      if (inverted) value = 255 - value;
    }
  }
}

// libtiff's own conversion serves palettes, CMYK, YCbCr and the like. It would darken plain pixels
// by their alpha, which Pillow does not.
void read_tiff_as_rgba(const TiffFile& tiff, MutablePixels to) {
  static_assert(std::endian::native == std::endian::little);
  TIFFRGBAImage image{};
  if (std::array<char, 1024> reason{};
      TIFFRGBAImageBegin(&image, tiff.get(), 1, reason.data()) == 0) {
    refuse_image_variant(fmt::format("an unusual TIFF ({})", reason.data()));
  }
  // It would flip, but never transpose.
  image.orientation = image.req_orientation = ORIENTATION_TOPLEFT;
  const int done =
      TIFFRGBAImageGet(&image, reinterpret_cast<std::uint32_t*>(to.data), to.width, to.height);
  TIFFRGBAImageEnd(&image);
  tiff.check(done != 0);
}

}  // namespace

void decode_tiff(std::span<const std::uint8_t> file, Raster& raster) {
  TiffFile tiff(file);  // not const, as libtiff's callbacks change it
  const TiffLayout layout(tiff);
  check_image_size(layout.width, layout.height);
  check_tiff_variant(tiff, layout);
  const ImageTraits traits{
      .orientation = tiff_orientation(tiff),
      .lossy = tiff.field<std::uint16_t>(TIFFTAG_COMPRESSION) == COMPRESSION_JPEG,
      .sixteen_bits = layout.bits == 16};
  const MutablePixels pixels =
      raster.start(layout.width, layout.height, layout.is_plain() ? layout.channels() : 4, traits);
  if (!layout.is_plain()) return read_tiff_as_rgba(tiff, pixels);
  (layout.bits == 8 ? read_tiff_blocks<std::uint8_t>
                    : read_tiff_blocks<std::uint16_t>)(tiff, layout, pixels);
  normalise_tiff_colours(layout, pixels);
}

}  // namespace paceline
