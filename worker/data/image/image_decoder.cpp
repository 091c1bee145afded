#include "worker/data/image/image_decoder.h"

#include <algorithm>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_format.h"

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

}  // namespace

Size ImageDecoder::open(std::span<const std::uint8_t> file) {
  if (file.empty()) fail<DamagedData>("the image is empty");
  const std::string_view format = image_format(file);
  if (format.empty())
    fail<DamagedData>("it is not a JPEG or a PNG, nor an image of another known kind");
  if (format != "JPEG" && format != "PNG") {
    fail<DamagedData>("the image is a {}, and only JPEG and PNG are decoded", format);
  }
  kind_ = format == "JPEG" ? Kind::kJpeg : Kind::kPng;
  return size_ = kind_ == Kind::kJpeg ? jpeg_.open(file) : png_.open(file);
}

Size ImageDecoder::open(std::span<const std::uint8_t> pixels, ImageShape shape) {
  kind_ = Kind::kRaw;
  size_ = {shape.width, shape.height};
  raw_ = Pixels::packed(pixels.data(), size_, shape.channels);
  return size_;
}

void ImageDecoder::render(const Resizing& resizing, MutablePixels to, bool mirror) {
  const int shrink = kind_ == Kind::kJpeg ? choose_shrink(resizing) : 1;
  const Box& box = resizing.box;
  const Resizing rest{{box.x / shrink, box.y / shrink, box.width / shrink, box.height / shrink},
                      resizing.output,
                      resizing.part};
  const Size image = shrunk(size_, shrink);
  const Rect needed = resize_footprint(rest, image);
  const Pixels pixels =
      kind_ == Kind::kJpeg
          ? jpeg_.decode(needed, shrink, to.channels)
          : with_channels((kind_ == Kind::kPng ? png_.decode() : raw_).part(needed), to.channels,
                          converted_);
  resizer_.resize({pixels, needed.x, needed.y, image}, rest, to, mirror);
}

}  // namespace paceline
