#include "worker/device/cpu/linear_kernel.h"

#include "worker/device/cpu/channel_loops.h"

namespace paceline::cpu {
namespace {

Activation activation_of(const Operation& operation) {
  if (const auto* dense = std::get_if<Dense>(&operation)) return dense->activation;
  return std::get<Convolution>(operation).activation;
}

}  // namespace

LinearKernel::LinearKernel(const KernelSpec& spec)
    : CpuKernel(spec),
      activation_(activation_of(spec.operation)),
      channels_(spec.output.channels) {}

void LinearKernel::run_forward(const Launch& launch) {
  compute_output(launch);
  const float* bias = launch.parameters.bias;
  if (bias == nullptr && activation_ == Activation::kNone) return;
  for (std::size_t c = 0; bias != nullptr && c < channels_; ++c) bias_.set(c, bias[c]);
  const std::size_t width = row_width(channels_);
  parallel_for(launch.output_count, width, [&](Subrange range) {
    activate({range.begin, range.end, width}, bias_.row(), activation_, launch.output);
  });
}

void LinearKernel::run_backward(const Launch& launch) {
  float* bias = launch.gradients.bias;
  if (bias != nullptr || activation_ != Activation::kNone) {
    const std::size_t width = row_width(channels_);
    bias_gradient_.clear();
    parallel_for(launch.output_count, width, [&](Subrange range) {
      deactivate({range.begin, range.end, width}, launch.output, activation_,
                 launch.output_gradient, bias_gradient_.row(range));
    });
    for (std::size_t c = 0; bias != nullptr && c < channels_; ++c) {
      bias[c] = static_cast<float>(bias_gradient_.total(c));
    }
  }
  compute_weight_gradient(launch);
  if (launch.input_gradient != nullptr) compute_input_gradient(launch);
}

}  // namespace paceline::cpu
