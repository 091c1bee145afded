#include "worker/data/augment/augmentation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/base/error.h"

namespace paceline {
namespace {

// Keeps the longer side of the thinnest image, once resized and padded, within an int.
constexpr int kMaxLength = 16'384;
constexpr int kCropTries = 10;

// Ties go to even, as in torchvision, so that its crops and ours hold the same pixels.
int round_even(double value) { return static_cast<int>(std::nearbyint(value)); }

int draw_offset(int slack, Random& random) { return static_cast<int>(random.below(slack + 1)); }

Box to_box(Rect rect) { return {1.0 * rect.x, 1.0 * rect.y, 1.0 * rect.width, 1.0 * rect.height}; }

Rect draw_resized_crop(const Augmentation& a, Size image, Random& random) {
  const double area = 1.0 * image.width * image.height;
  for (int attempt = 0; attempt < kCropTries; ++attempt) {
    const double part = area * random.uniform(a.min_area, a.max_area);
    const double aspect = std::exp(random.uniform(std::log(a.min_aspect), std::log(a.max_aspect)));
    const double width = std::nearbyint(std::sqrt(part * aspect));
    const double height = std::nearbyint(std::sqrt(part / aspect));
    if (width < 1 || width > image.width || height < 1 || height > image.height) continue;
    Rect crop{0, 0, static_cast<int>(width), static_cast<int>(height)};
    crop.x = draw_offset(image.width - crop.width, random);
    crop.y = draw_offset(image.height - crop.height, random);
    return crop;
  }
  // The largest centred part whose aspect is allowed.
  const int width = round_even(std::clamp(image.height * a.max_aspect, 1.0, 1.0 * image.width));
  const int height = round_even(std::clamp(image.width / a.min_aspect, 1.0, 1.0 * image.height));
  return {(image.width - width) / 2, (image.height - height) / 2, width, height};
}

// `length` times `to` over `from`, rounded down.
int scaled(int length, int to, int from) {
  return static_cast<int>(std::int64_t{length} * to / from);
}

// The size of the image before it is padded and cropped.
Size size_before_crop(const Augmentation& a, Size image, Size output) {
  const Size size = a.resize > 0 ? with_shorter_side(image, a.resize) : image;
  const Size least{output.width - 2 * a.pad, output.height - 2 * a.pad};
  if (size.width >= least.width && size.height >= least.height) return size;
  if (std::int64_t{least.width} * image.height > std::int64_t{least.height} * image.width) {
    return {least.width, scaled(image.height, least.width, image.width)};
  }
  return {scaled(image.width, least.height, image.height), least.height};
}

CropPlan plan_plain_crop(const Augmentation& a, Size image, Size output, Random& random) {
  const Size size = size_before_crop(a, image, output);
  const auto offset = [&](int length, int wanted) {
    const int slack = length + 2 * a.pad - wanted;
    return (a.random_crop ? draw_offset(slack, random) : round_even(slack / 2.0)) - a.pad;
  };
  // The crop's corner in the resized image; negative inside the padding.
  const int x = offset(size.width, output.width);
  const int y = offset(size.height, output.height);

  const int left = std::max(x, 0);
  const int top = std::max(y, 0);
  const int width = std::min(x + output.width, size.width) - left;
  const int height = std::min(y + output.height, size.height) - top;
  if (width <= 0 || height <= 0) return {};
  const double across = 1.0 * image.width / size.width;
  const double down = 1.0 * image.height / size.height;
  return {.source = {left * across, top * down, width * across, height * down},
          .target = {left - x, top - y, width, height}};
}

void check_between(const char* what, int value, int low, int high) {
  if (value < low || value > high) {
    fail<UsageError>("{} must lie between {} and {}, not {}", what, low, high, value);
  }
}

}  // namespace

void validate(const Augmentation& augmentation, ImageShape target) {
  const Augmentation& a = augmentation;
  if (target.channels != 1 && target.channels != 3) {
    fail<UsageError>("images are loaded with 1 or 3 channels, not {}", target.channels);
  }
  check_between("the image height", target.height, 1, kMaxLength);
  check_between("the image width", target.width, 1, kMaxLength);
  check_between("the length to resize to", a.resize, 0, kMaxLength);
  check_between("the padding", a.pad, 0, kMaxLength);
  check_between("the fill value", a.fill, 0, 255);
  for (const double amount :
       {a.colour.brightness, a.colour.contrast, a.colour.saturation, a.colour.lighting}) {
    if (!(amount >= 0 && amount <= 1)) {
      fail<UsageError>("an amount of colour jitter must lie between 0 and 1, not {}", amount);
    }
  }
  if (!a.random_resized_crop) return;
  if (a.resize != 0 || a.pad != 0 || a.random_crop) {
    fail<UsageError>(
        "a random resized crop cannot be combined with a resize, padding or a random crop");
  }
  if (!(a.min_area > 0 && a.min_area <= a.max_area && a.max_area <= 1)) {
    fail<UsageError>("a crop's area needs 0 < minimum <= maximum <= 1, not {} to {}", a.min_area,
                     a.max_area);
  }
  if (!(a.min_aspect > 0 && a.min_aspect <= a.max_aspect && std::isfinite(a.max_aspect))) {
    fail<UsageError>("a crop's aspect ratio needs 0 < minimum <= maximum, not {} to {}",
                     a.min_aspect, a.max_aspect);
  }
}

std::string summarize(const Augmentation& a) {
  std::vector<std::string> parts;
  if (a.random_resized_crop) {
    parts.push_back(fmt::format("random resized crop (area {:g} to {:g}, aspect {:.3g} to {:.3g})",
                                a.min_area, a.max_area, a.min_aspect, a.max_aspect));
  }
  if (a.resize > 0) parts.push_back(fmt::format("shorter side to {}", a.resize));
  if (a.pad > 0) parts.push_back(fmt::format("pad {} with {}", a.pad, a.fill));
  if (a.random_crop) {
    parts.emplace_back("random crop");
  } else if (!a.random_resized_crop && !parts.empty()) {
    parts.emplace_back("centre crop");
  }
  if (a.mirror) parts.emplace_back("mirror");
  for (const auto& [name, amount] :
       {std::pair("brightness", a.colour.brightness), std::pair("contrast", a.colour.contrast),
        std::pair("saturation", a.colour.saturation),
        std::pair("PCA lighting", a.colour.lighting)}) {
    if (amount > 0) parts.push_back(fmt::format("{} {:g}", name, amount));
  }
  return parts.empty() ? "as stored" : fmt::format("{}", fmt::join(parts, ", "));
}

Size with_shorter_side(Size image, int side) {
  const int shorter = std::min(image.width, image.height);
  return {scaled(image.width, side, shorter), scaled(image.height, side, shorter)};
}

CropPlan plan_crop(const Augmentation& augmentation, Size image, Size output, Random& random) {
  CropPlan plan = augmentation.random_resized_crop
                      ? CropPlan{.source = to_box(draw_resized_crop(augmentation, image, random)),
                                 .target = {0, 0, output.width, output.height}}
                      : plan_plain_crop(augmentation, image, output, random);
  plan.mirror = augmentation.mirror && random.below(2) == 1;
  return plan;
}

}  // namespace paceline
