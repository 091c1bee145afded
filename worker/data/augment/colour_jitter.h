#pragma once

#include <cstdint>
#include <span>

#include "common/base/random.h"

namespace paceline {

// Random changes of colour. Each amount lies between 0, which is off, and 1.
struct ColourJitter {
  // Each is scaled by a factor that is uniform in 1 plus or minus the amount, in a random order.
  double brightness = 0;
  double contrast = 0;
  double saturation = 0;
  // Then light is added along the principal axes of ImageNet's colours, with this deviation.
  double lighting = 0;

  bool operator==(const ColourJitter&) const = default;
};

// Changes `pixels`, which are packed and grey (1 channel) or RGB (3), in place. The result is the
// same on every instruction set.
void jitter_colours(const ColourJitter& jitter, std::span<std::uint8_t> pixels, int channels,
                    Random& random);

}  // namespace paceline
