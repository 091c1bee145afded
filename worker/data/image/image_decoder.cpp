#include "worker/data/image/image_decoder.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "common/base/error.h"
#include "worker/data/image/bmp_decoder.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/gif_decoder.h"
#include "worker/data/image/image_format.h"
#include "worker/data/image/png_decoder.h"
#include "worker/data/image/pnm_decoder.h"
#include "worker/data/image/tiff_decoder.h"
#include "worker/data/image/webp_decoder.h"

namespace paceline {
namespace {

// Shrinking in the DCT is cheap but averages crudely, so it leaves at least this much of a
// reduction to the resizer. That keeps pixels within 1 in 255 of an exact resize, on average.
constexpr double kLeastFilteredReduction = 2;

int choose_shrink(const Resizing& resizing) {
  const double reduction = std::min(resizing.box.width / resizing.output.width,
                                    resizing.box.height / resizing.output.height);
  int shrink = 1;
  while (shrink < 8 && reduction >= 2 * shrink * kLeastFilteredReduction) shrink *= 2;
  return shrink;
}

struct WholeImageDecoder {
  std::string_view format;
  void (*decode)(std::span<const std::uint8_t> file, Raster& raster);
};

constexpr auto kWholeImageDecoders = std::to_array<WholeImageDecoder>({
    {"PNG", decode_png},
    {"WebP", decode_webp},
    {"BMP", decode_bmp},
    {"TIFF", decode_tiff},
    {"GIF", decode_gif},
    {"PNM", decode_pnm},
});

void decode_whole(std::string_view format, std::span<const std::uint8_t> file, Raster& raster) {
  if (file.empty()) fail<DamagedData>("the image is empty");
  if (format.empty()) {
    fail<DamagedData>("it does not start as an image of a known kind; {} are decoded",
                      kDecodedFormats);
  }
  const auto* decoder = std::ranges::find(kWholeImageDecoders, format, &WholeImageDecoder::format);
  if (decoder == kWholeImageDecoders.end()) throw UnsupportedImage(why_not_decoded(format));
  decoder->decode(file, raster);
}

}  // namespace

Size ImageDecoder::open(std::span<const std::uint8_t> file) {
  const std::string_view format = image_format(file);
  is_jpeg_ = format == "JPEG";
  if (is_jpeg_) {
    stored_size_ = jpeg_.open(file);
    traits_ = {.orientation = jpeg_.orientation(), .lossy = true};
  } else {
    decode_whole(format, file, raster_);
    whole_ = raster_.finish();
    stored_size_ = {whole_.width, whole_.height};
    traits_ = raster_.traits();
  }
  return traits_.orientation.turned(stored_size_);
}

Size ImageDecoder::open(std::span<const std::uint8_t> pixels, ImageShape shape) {
  is_jpeg_ = false;
  stored_size_ = {shape.width, shape.height};
  traits_ = {};
  whole_ = Pixels::packed(pixels.data(), stored_size_, shape.channels);
  return stored_size_;
}

// The result is turned, and not the image, which is larger and may be decoded only in part.
void ImageDecoder::render(const Resizing& resizing, MutablePixels to, bool mirror) {
  const Orientation orientation = traits_.orientation;
  if (orientation.is_upright()) return render_as_stored(resizing, to, mirror);
  const Size size = orientation.turned({to.width, to.height});
  unturned_.resize(to.row_bytes() * to.height);
  render_as_stored(orientation.before_turning(resizing, stored_size_),
                   MutablePixels::packed(unturned_.data(), size, to.channels), false);
  (mirror ? orientation.mirrored() : orientation)
      .turn(Pixels::packed(unturned_.data(), size, to.channels), to);
}

void ImageDecoder::render_as_stored(const Resizing& resizing, MutablePixels to, bool mirror) {
  const int shrink = is_jpeg_ ? choose_shrink(resizing) : 1;
  const Box& box = resizing.box;
  const Resizing rest{{box.x / shrink, box.y / shrink, box.width / shrink, box.height / shrink},
                      resizing.output,
                      resizing.part};
  const Size image = shrunk(stored_size_, shrink);
  const Rect needed = resize_footprint(rest, image);
  const Pixels pixels = is_jpeg_ ? jpeg_.decode(needed, shrink, to.channels)
                                 : with_channels(whole_.part(needed), to.channels, converted_);
  resizer_.resize({pixels, needed.x, needed.y, image}, rest, to, mirror);
}

}  // namespace paceline
