#pragma once

#include <cstddef>

#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline::cpu {

// What a convolution's window sees of one sample, as a matrix: a row for each pixel of the output,
// in the order of OHWI weights.
struct Patches {
  ImageShape input;
  ImageShape output;
  Window window;

  std::size_t rows() const { return static_cast<std::size_t>(output.height) * output.width; }
  std::size_t columns() const {
    return static_cast<std::size_t>(input.channels) * window.size * window.size;
  }

  void gather(const float* image, float* matrix) const;

  // Adds each element of the matrix to the place that gather takes it from.
  void scatter(const float* matrix, float* image) const;
};

}  // namespace paceline::cpu
