#pragma once

#include <string>

#include "common/base/random.h"
#include "worker/data/augment/colour_jitter.h"
#include "worker/data/image/geometry.h"
#include "worker/image_shape.h"

namespace paceline {

// How a stored image becomes one of the target size. The default is a plain centre crop.
struct Augmentation {
  // Takes a random part of the image and resizes it to the target, as torchvision's
  // RandomResizedCrop does. With it, `resize`, `pad` and `random_crop` must be off.
  bool random_resized_crop = false;
  double min_area = 0.08;  // as fractions of the image
  double max_area = 1;
  double min_aspect = 3.0 / 4;  // width over height, drawn log-uniformly
  double max_aspect = 4.0 / 3;

  // Otherwise, in this order:
  int resize = 0;  // the length of the shorter side; 0 only enlarges an image that is too small
  int pad = 0;     // pixels added on each side
  int fill = 0;    // their value, 0 to 255
  bool random_crop = false;  // in place of the centre crop

  bool mirror = false;  // left to right, half of the time

  ColourJitter colour;  // last, on the whole output
};

// Throws UsageError if the settings contradict each other or cannot give images of `target`.
void validate(const Augmentation& augmentation, ImageShape target);

// Such as "shorter side to 256, centre crop".
std::string summarize(const Augmentation& augmentation);

// The outcome of the draws for one image: `source` is resized to `target`, the rest of the output
// is filled, and the whole is mirrored. It is known before any pixel is decoded.
struct CropPlan {
  Box source;
  Rect target;  // empty if the crop holds only padding
  bool mirror = false;

  bool operator==(const CropPlan&) const = default;
};

// With its shorter side at `side`, and the longer one rounded down.
Size with_shorter_side(Size image, int side);

// `augmentation` is valid for a target of size `output`.
CropPlan plan_crop(const Augmentation& augmentation, Size image, Size output, Random& random);

}  // namespace paceline
