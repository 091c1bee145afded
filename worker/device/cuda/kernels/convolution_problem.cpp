#include "worker/device/cuda/kernels/convolution_problem.h"

namespace paceline::cuda {
namespace {

// Tensor cores take channels in runs of 16 bytes.
constexpr int in_whole_runs(int channels) { return (channels + 7) / 8 * 8; }

// Hopper's engines pass over a layer of few channels, and load channels 64 at a time.
std::vector<ConvolutionForm> folded_forms(const ConvolutionForm& layer) {
  constexpr int kLoaded = 64;
  const int stride = layer.window.stride;
  const int size = (layer.window.size + stride - 1) / stride;
  const int channels = in_whole_runs(stride * stride * layer.input.channels);
  std::vector<ConvolutionForm> forms{
      {layer.type,
       {channels, layer.output.height + size - 1, layer.output.width + size - 1},
       layer.output,
       {size},
       true}};
  if (channels > kLoaded / 2 && channels < kLoaded) {
    forms.push_back(forms.front());
    forms.front().input.channels = kLoaded;
  }
  return forms;
}

}  // namespace

std::vector<ConvolutionForm> forms_for(const Convolution& operation, ImageShape input, DType type) {
  const ConvolutionForm layer{type, input, output_shape(operation, input), operation.window};
  const auto padded = [&](int channels) {
    ConvolutionForm form = layer;
    form.input.channels = channels;
    return form;
  };
  if (type == DType::kFloat32) {
    return input.channels < 4 ? std::vector{layer, padded(4)} : std::vector{layer};
  }
  if (input.channels > 4) return {padded(in_whole_runs(input.channels))};
  if (layer.window.stride == 1) return {padded(8), padded(4)};
  // cuDNN has kernels of its own for a stride of 2 with four channels of float16.
  const bool suits = type == DType::kFloat16 && layer.window.stride == 2;
  std::vector<ConvolutionForm> forms = folded_forms(layer);
  forms.insert(suits ? forms.begin() : forms.end(), padded(4));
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
