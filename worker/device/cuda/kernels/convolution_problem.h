#pragma once

// A convolution as cuDNN is given it.

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/tensor/dtype.h"
#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline::cuda {

// It may differ from the layer in type, in having input channels of zeros added, and in being
// folded.
struct ConvolutionForm {
  DType type = DType::kFloat32;
  ImageShape input;
  ImageShape output;
  Window window;
  bool folded = false;  // by the layer's stride; see fold.h

  constexpr ImageShape filter() const { return {input.channels, window.size, window.size}; }
  std::size_t weight_rows() const {
    return static_cast<std::size_t>(output.channels) * window.size * window.size;
  }
};

// The forms worth trying, the likeliest first.
std::vector<ConvolutionForm> forms_for(const Convolution& operation, ImageShape input, DType type);

// Named after the array that is computed from the other two.
enum class Direction : std::uint8_t { kOutput, kInput, kWeights };

// All have the form's type. In backward, `output` and the result are gradients.
struct ConvolutionArrays {
  const void* input = nullptr;
  const void* weights = nullptr;  // OHWI
  const void* output = nullptr;
  const void* bias = nullptr;  // only if it is fused
};

struct ConvolutionProblem {
  ConvolutionForm form;
  Direction direction = Direction::kOutput;
  int samples = 0;
  bool accumulates = false;      // adds to the result; for kInput
  bool fuses_bias_relu = false;  // for kOutput

  // Of the array that this direction would compute.
  std::size_t elements(Direction array) const;
  // The products that add up to one element of the result, counting those with padding.
  std::size_t terms() const;
};

}  // namespace paceline::cuda
