#pragma once

#include <variant>

#include "worker/device/operation.h"

namespace paceline {

// In one sample's forward pass. Only convolutions and dense layers count: the rest is under 1%.
inline double multiply_adds(const Operation& operation, ImageShape input) {
  const auto weights = static_cast<double>(count_operands(operation, input).weights);
  if (std::holds_alternative<Dense>(operation)) return weights;
  if (!std::holds_alternative<Convolution>(operation)) return 0;
  const ImageShape output = output_shape(operation, input);
  return weights * output.height * output.width;
}

}  // namespace paceline
