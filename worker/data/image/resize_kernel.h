#pragma once

#include <vector>

#include "worker/data/image/pixels.h"

namespace paceline {

// A filter along one axis: output i is the sum over t below `taps` of
// weights[i * taps + t] * input[first[i] + t]. Every such input exists.
struct AxisFilter {
  int taps = 0;
  std::vector<int> first;
  std::vector<float> weights;
};

// Filters `from` into `to`, which has the same channels (1 or 3), rounding once. Vectorised, with
// the same result on every instruction set. `scratch` is kept between calls to save allocations.
void apply_filters(Pixels from, const AxisFilter& across, const AxisFilter& down, MutablePixels to,
                   std::vector<float>& scratch);

}  // namespace paceline
