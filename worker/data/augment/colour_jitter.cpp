#include "worker/data/augment/colour_jitter.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "worker/data/augment/colour_kernel.h"

namespace paceline {
namespace {

// The eigenvalues of ImageNet's colour covariance that AlexNet's recipe uses, on the 0-255 scale,
// and for each the eigenvector in red, green and blue.
constexpr std::array<double, 3> kEigenvalues = {55.46, 4.794, 1.148};
constexpr std::array<std::array<double, 3>, 3> kEigenvectors = {
    {{-0.5675, -0.5808, -0.5836}, {0.7192, -0.0045, -0.6948}, {0.4009, -0.8140, 0.4203}}};
constexpr std::array<double, 3> kGreyShares = {0.299, 0.587, 0.114};

enum class Change : std::uint8_t { kBrightness, kContrast, kSaturation };

std::int32_t fixed(double value) {
  return static_cast<std::int32_t>(std::lround(value * ColourMap::kOne));
}

double amount_of(const ColourJitter& jitter, Change change) {
  if (change == Change::kBrightness) return jitter.brightness;
  return change == Change::kContrast ? jitter.contrast : jitter.saturation;
}

ColourMap draw_lighting(double deviation, int channels, Random& random) {
  std::array<double, 3> light{};
  for (std::size_t axis = 0; axis < kEigenvalues.size(); ++axis) {
    const double length = random.normal() * deviation * kEigenvalues[axis];
    for (std::size_t c = 0; c < light.size(); ++c) light[c] += length * kEigenvectors[axis][c];
  }
  if (channels == 1) {
    light[0] = light[0] * kGreyShares[0] + light[1] * kGreyShares[1] + light[2] * kGreyShares[2];
  }
  return {.offsets = {fixed(light[0]), fixed(light[1]), fixed(light[2])}};
}

}  // namespace

void jitter_colours(const ColourJitter& jitter, std::span<std::uint8_t> pixels, int channels,
                    Random& random) {
  if (jitter == ColourJitter{}) return;
  std::array order = {Change::kBrightness, Change::kContrast, Change::kSaturation};
  for (std::size_t i = order.size(); i > 1; --i) std::swap(order[i - 1], order[random.below(i)]);
  for (const Change change : order) {
    const double amount = amount_of(jitter, change);
    if (amount == 0) continue;
    // Each blends the image with another: black, its mean grey, or itself in grey.
    const double factor = random.uniform(1 - amount, 1 + amount);
    ColourMap map{.own = fixed(factor)};
    if (change == Change::kContrast)
      map.offsets.fill(fixed((1 - factor) * mean_grey(pixels, channels)));
    if (change == Change::kSaturation) map.grey = ColourMap::kOne - map.own;
    map_colours(map, pixels, channels);
  }
  if (jitter.lighting > 0) {
    map_colours(draw_lighting(jitter.lighting, channels, random), pixels, channels);
  }
}

}  // namespace paceline
