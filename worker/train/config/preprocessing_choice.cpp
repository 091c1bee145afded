#include "worker/train/config/preprocessing_choice.h"

#include <algorithm>
#include <filesystem>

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

// MXNet's scripts treat grey images as we do, and lack our other networks.
bool differs_in_mxnet(const NetworkOptions& network) {
  return network.input.channels == 3 && !is_torchvision(network.name) && network.name != "convnet";
}

void require_known_pixels(const Inheritance& inherited, const NetworkOptions& network) {
  if (inherited.origin == Inheritance::Origin::kUnmarkedParams && differs_in_mxnet(network)) {
    fail<UsageError>(
        "nothing beside {} tells how its pixels were scaled.\n  If MXNet trained it with its "
        "defaults, pass --rgb-std 1,1,1. If Paceline did, pass --rgb-std 58.393,57.12,57.375. "
        "Otherwise pass the --rgb-mean and --rgb-std that it had.",
        inherited.file);
  }
  if (inherited.origin == Inheritance::Origin::kBesideOther) {
    fail<UsageError>(
        "the model.json beside {} describes other weights, those of model.safetensors.\n  If its "
        "preprocessing and classes hold for these too, copy it to {}. Otherwise pass the "
        "--rgb-mean, --rgb-std and other flags that they were trained with.",
        inherited.file, std::filesystem::path(inherited.file).replace_extension(".json").string());
  }
}

void choose_normalisation(const Flags& flags, const NetworkOptions& network,
                          const Inheritance& inherited, Preprocessing& out) {
  if (flags.rgb_std.empty() && !flags.benchmark && !flags.test_io) {
    require_known_pixels(inherited, network);
  }
  std::vector<float> mean{0};
  std::vector<float> deviation{255};
  if (std::ssize(inherited.mean) == network.input.channels) {
    mean = inherited.mean;
    deviation = inherited.deviation;
  } else if (flags.benchmark) {
    mean = deviation = {128};
  } else if (network.input.channels == 3 && is_torchvision(network.name)) {
    mean = {123.675F, 116.28F, 103.53F};
    deviation = {58.395F, 57.12F, 57.375F};
  } else if (network.input.channels == 3) {
    mean = {123.68F, 116.779F, 103.939F};
    deviation = {58.393F, 57.12F, 57.375F};
    if (inherited.origin == Inheritance::Origin::kMxnet) deviation = {1};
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

int usual_resize(const Flags& flags, ImageShape shape, const RunContext& context, bool fits) {
  const int side = std::max(shape.height, shape.width);
  const Inheritance& inherited = context.inheritance;
  if (inherited.resize && inherited.input) {
    // At another input size, the crop takes the same share of an image.
    const std::int64_t before = std::max(inherited.input->height, inherited.input->width);
    return static_cast<int>((std::int64_t{*inherited.resize} * side + before / 2) / before);
  }
  if (fits) return 0;
  if (side > kLargestSmallSide) return context.native_shape ? side : (side * 256 + 112) / 224;
  // MXNet crops images as they are stored, such as 28 of CIFAR's 32 pixels.
  return inherited.origin == Inheritance::Origin::kMxnet && !flags.new_classifier ? 0 : side;
}

}  // namespace

Preprocessing choose_preprocessing(const Flags& flags, const NetworkOptions& network,
                                   const RunContext& context) {
  const ImageShape shape = network.input;
  const std::optional<ImageShape>& native = context.native_shape;
  const bool fits = native && native->height == shape.height && native->width == shape.width;

  Preprocessing preprocessing{.images_have_input_size = fits && !flags.resize};
  preprocessing.validation.resize =
      flags.resize.value_or(usual_resize(flags, shape, context, fits));
  preprocessing.training = choose_augmentation(flags, shape, preprocessing.validation.resize);
  choose_normalisation(flags, network, context.inheritance, preprocessing);
  if (!flags.benchmark) {
    validate(preprocessing.training, shape);
    validate(preprocessing.validation, shape);
  }
  return preprocessing;
}

}  // namespace paceline
