#include "worker/train/config/preprocessing_choice.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {
namespace {

// Up to here images are treated like CIFAR's, and beyond like ImageNet's.
constexpr int kLargestSmallSide = 64;

std::vector<float> per_channel(const char* flag, const std::vector<double>& given,
                               std::vector<float> fallback, int channels) {
  std::vector<float> values =
      given.empty() ? std::move(fallback) : std::vector<float>(given.begin(), given.end());
  if (values.size() == 1) values.assign(channels, float{values.front()});
  if (std::ssize(values) != channels) {
    fail<UsageError>("{} has {} values, but the images have {}", flag, values.size(),
                     format_count(channels, "channel"));
  }
  return values;
}

void choose_normalisation(const Flags& flags, const NetworkOptions& network, Preprocessing& out) {
  std::vector<float> mean{0};
  std::vector<float> deviation{255};
  if (flags.benchmark) {
    mean = deviation = {128};
  } else if (network.input.channels == 3 && is_torchvision(network.name)) {
    mean = {123.675F, 116.28F, 103.53F};
    deviation = {58.395F, 57.12F, 57.375F};
  } else if (network.input.channels == 3) {
    mean = {123.68F, 116.779F, 103.939F};
    deviation = {58.393F, 57.12F, 57.375F};
  }
  out.mean = per_channel("--rgb-mean", flags.rgb_mean, mean, network.input.channels);
  out.deviation = per_channel("--rgb-std", flags.rgb_std, deviation, network.input.channels);
}

void adjust_resized_crop(const Flags& flags, Augmentation& crop) {
  crop.min_area = flags.min_area.value_or(crop.min_area);
  crop.max_area = flags.max_area.value_or(crop.max_area);
  if (flags.max_aspect && !flags.min_aspect) {
    if (*flags.max_aspect >= 1) {
      fail<UsageError>("--max-random-aspect-ratio of 1 or more needs --min-random-aspect-ratio");
    }
    crop.min_aspect = 1 - *flags.max_aspect;
    crop.max_aspect = 1 + *flags.max_aspect;
  } else {
    crop.min_aspect = flags.min_aspect.value_or(crop.min_aspect);
    crop.max_aspect = flags.max_aspect.value_or(crop.max_aspect);
  }
}

ColourJitter choose_jitter(const Flags& flags) {
  const ColourJitter preset =
      flags.imagenet_augmentation ? ColourJitter{0.4, 0.4, 0.4, 0.1} : ColourJitter{};
  return {flags.brightness.value_or(preset.brightness), flags.contrast.value_or(preset.contrast),
          flags.saturation.value_or(preset.saturation), flags.pca_noise.value_or(preset.lighting)};
}

Augmentation choose_augmentation(const Flags& flags, ImageShape shape, int resize) {
  const bool large =
      flags.imagenet_augmentation || std::max(shape.height, shape.width) > kLargestSmallSide;
  // Small grey images are mostly digits and the like, which do not bear mirroring.
  const bool standard = flags.augment == "standard" && (large || shape.channels > 1);
  const bool asks_plain = flags.random_crop.value_or(false) || flags.pad_size.value_or(0) > 0;
  const bool asks_resized =
      flags.min_area || flags.max_area || flags.min_aspect || flags.max_aspect;
  Augmentation augmentation{.mirror = flags.random_mirror.value_or(standard),
                            .colour = choose_jitter(flags)};
  augmentation.random_resized_crop =
      flags.random_resized_crop.value_or(asks_resized || (standard && large && !asks_plain));
  if (augmentation.random_resized_crop ? asks_plain : asks_resized) {
    fail<UsageError>(
        "the flags for area and aspect ratio belong to --random-resized-crop 1, which does not go "
        "with --random-crop or --pad-size");
  }
  if (augmentation.random_resized_crop) {
    adjust_resized_crop(flags, augmentation);
    return augmentation;
  }
  augmentation.resize = resize;
  augmentation.pad = flags.pad_size.value_or(standard && !large ? 4 : 0);
  augmentation.fill = flags.fill_value.value_or(0);
  augmentation.random_crop = flags.random_crop.value_or(standard || augmentation.pad > 0);
  return augmentation;
}

}  // namespace

std::optional<std::string> pixel_scale_warning(const Flags& flags) {
  const auto fraction = [](double value) { return value > 0 && value < 1; };
  if (std::ranges::none_of(flags.rgb_mean, fraction) &&
      std::ranges::none_of(flags.rgb_std, fraction)) {
    return std::nullopt;
  }
  return "--rgb-mean and --rgb-std are on the 0-255 scale. Multiply values from PyTorch by 255.";
}

Preprocessing choose_preprocessing(const Flags& flags, const NetworkOptions& network,
                                   const std::optional<ImageShape>& native) {
  const ImageShape shape = network.input;
  const int side = std::max(shape.height, shape.width);
  int resize = side > kLargestSmallSide ? (side * 256 + 112) / 224 : side;
  if (native) resize = native->height == shape.height && native->width == shape.width ? 0 : side;

  Preprocessing preprocessing;
  preprocessing.validation.resize = flags.resize.value_or(resize);
  preprocessing.training = choose_augmentation(flags, shape, preprocessing.validation.resize);
  choose_normalisation(flags, network, preprocessing);
  if (!flags.benchmark) {
    validate(preprocessing.training, shape);
    validate(preprocessing.validation, shape);
  }
  return preprocessing;
}

}  // namespace paceline
