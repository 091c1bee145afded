#include "worker/device/cuda/kernels/convolution_problem.h"

namespace paceline::cuda {

// Tensor cores take channels in runs of 16 bytes. cuDNN also has kernels for a first layer of
// stride 2 with four channels of float16; other types it pads again, in its workspace.
std::vector<ConvolutionForm> forms_for(const Convolution& operation, ImageShape input, DType type) {
  std::vector<int> widths{(input.channels + 7) / 8 * 8};
  if (type == DType::kFloat32) {
    widths = {input.channels};
    if (input.channels < 4) widths.push_back(4);
  } else if (input.channels <= 4) {
    const bool suits = type == DType::kFloat16 && operation.window.stride == 2;
    widths.insert(suits ? widths.begin() : widths.end(), 4);
  }
  std::vector<ConvolutionForm> forms;
  for (const int channels : widths) {
    forms.push_back({type,
                     {channels, input.height, input.width},
                     output_shape(operation, input),
                     operation.window});
  }
  return forms;
}

std::size_t ConvolutionProblem::elements(Direction array) const {
  if (array == Direction::kWeights) return form.weight_rows() * form.input.channels;
  return (array == Direction::kInput ? form.input : form.output).size() * samples;
}

std::size_t ConvolutionProblem::terms() const {
  if (direction == Direction::kInput) return form.weight_rows();
  return elements(direction == Direction::kOutput ? Direction::kWeights : Direction::kOutput) /
         form.output.channels;
}

}  // namespace paceline::cuda
