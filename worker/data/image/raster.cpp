#include "worker/data/image/raster.h"

#include <algorithm>
#include <cstdlib>
#include <span>

#include "common/base/error.h"

namespace paceline {
namespace {

// In these functions a pixel is `colours` bytes, and then its alpha.

// As in drawings on a clear canvas, whose every pixel is black.
bool lies_in_alpha_alone(std::span<const std::uint8_t> bytes, int colours) {
  constexpr int kRoundingNoise = 4;
  bool alpha_varies = false;
  for (std::size_t at = 0; at < bytes.size(); at += colours + 1) {
    for (int c = 0; c < colours; ++c) {
      if (std::abs(bytes[at + c] - bytes[c]) > kRoundingNoise) return false;
    }
    alpha_varies |= std::abs(bytes[at + colours] - bytes[colours]) > kRoundingNoise;
  }
  return alpha_varies;
}

void draw_on_background(std::span<std::uint8_t> bytes, int colours) {
  const int background = std::ranges::min(bytes.first(colours)) < 128 ? 255 : 0;
  for (std::size_t at = 0; at < bytes.size(); at += colours + 1) {
    const int alpha = bytes[at + colours];
    for (std::uint8_t& value : bytes.subspan(at, colours)) {
      value = static_cast<std::uint8_t>((value * alpha + background * (255 - alpha) + 127) / 255);
    }
  }
}

template <int kColours>
void drop_alpha(std::vector<std::uint8_t>& bytes) {
  if (lies_in_alpha_alone(bytes, kColours)) draw_on_background(bytes, kColours);
  const std::size_t pixels = bytes.size() / (kColours + 1);
  std::uint8_t* data = bytes.data();
  for (std::size_t i = 0; i < pixels; ++i) {
    for (int c = 0; c < kColours; ++c) data[i * kColours + c] = data[i * (kColours + 1) + c];
  }
  bytes.resize(pixels * kColours);
}

}  // namespace

MutablePixels Raster::start(std::uint64_t width, std::uint64_t height, int channels,
                            const ImageTraits& traits) {
  check_image_size(width, height, most_pixels_);
  size_ = {static_cast<int>(width), static_cast<int>(height)};
  channels_ = channels;
  traits_ = traits;
  bytes_.assign(width * height * channels, 0);
  return MutablePixels::packed(bytes_.data(), size_, channels);
}

Pixels Raster::finish() {
  if (channels_ == 2) drop_alpha<1>(bytes_);
  if (channels_ == 4) drop_alpha<3>(bytes_);
  channels_ = channels_ < 3 ? 1 : 3;

  // Instruments store 8, 10 or 12 bits in 16, and the file does not say how many.
  const auto within_12_bits = [](std::uint8_t value) {
    return value <= scale_to_byte(4095, 65535);
  };
  if (traits_.sixteen_bits && std::ranges::all_of(bytes_, within_12_bits)) {
    fail<UnsupportedImage>(
        "it uses only the lowest sixteenth of its 16-bit range, and would be nearly black in 8 "
        "bits; scale it, as for 12 bits with `convert IN -evaluate multiply 16 -depth 8 OUT.png`");
  }
  return Pixels::packed(bytes_.data(), size_, channels_);
}

}  // namespace paceline
