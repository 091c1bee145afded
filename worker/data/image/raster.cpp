#include "worker/data/image/raster.h"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace paceline {
namespace {

constexpr std::uint8_t kWhiteOf12Bits = scale_to_byte(4095, 65535);

// In these functions a pixel is `colours` bytes, and then its alpha.

// As in a drawing on a clear canvas, whose every pixel is black, or every pixel white.
bool lies_in_alpha_alone(std::span<const std::uint8_t> bytes, int colours) {
  constexpr int kRoundingNoise = 4;
  const int ink = bytes[0] < 128 ? 0 : 255;
  bool alpha_varies = false;
  for (std::size_t at = 0; at < bytes.size(); at += colours + 1) {
    for (int c = 0; c < colours; ++c) {
      if (std::abs(bytes[at + c] - ink) > kRoundingNoise) return false;
    }
    alpha_varies |= std::abs(bytes[at + colours] - bytes[colours]) > kRoundingNoise;
  }
  return alpha_varies;
}

void draw_on_background(std::span<std::uint8_t> bytes, int colours) {
  const bool black_ink = bytes[0] < 128;
  for (std::size_t at = 0; at < bytes.size(); at += colours + 1) {
    const std::uint8_t alpha = bytes[at + colours];
    std::ranges::fill(bytes.subspan(at, colours), black_ink ? 255 - alpha : alpha);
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
  traits_.within_12_bits = traits_.sixteen_bits && std::ranges::max(bytes_) <= kWhiteOf12Bits;
  return Pixels::packed(bytes_.data(), size_, channels_);
}

}  // namespace paceline
