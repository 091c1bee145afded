#include "worker/selftest/layer_reference.h"

#include <cmath>
#include <utility>

#include "worker/device/cpu/cpu_device.h"

namespace paceline::selftest {

KernelSpec with_test_settings(KernelSpec spec) {
  spec.label_smoothing = 0.1F;
  spec.top_k = 5;
  for (int c = 0; c < spec.input.channels; ++c) {
    spec.mean.push_back(static_cast<float>(100 + 10 * c));
    spec.deviation.push_back(static_cast<float>(50 + 5 * c));
  }
  return spec;
}

std::string layer_name(const Operation& operation, ImageShape input, bool accumulates) {
  return summarize(operation, input) + (accumulates ? ", adding" : "");
}

// A few roundings of the type. Products of float32 may use TF32, which rounds like float16.
double error_limit(const Operation& operation, DType type) {
  if (type == DType::kBFloat16) return 3e-2;
  const bool multiplies =
      std::holds_alternative<Convolution>(operation) || std::holds_alternative<Dense>(operation);
  return type == DType::kFloat16 || multiplies ? 6e-3 : 1e-4;
}

LayerReference::LayerReference(KernelSpec spec)
    : spec_(std::move(spec)), device_(make_cpu_device({})) {
  spec_.type = DType::kFloat32;
  kernel_ = device_->operations().prepare(spec_);
}

// Rounding decides whether a ReLU passes a value near zero, so those get no gradient.
LayerValues LayerReference::values(int samples) {
  LayerValues values(spec_, samples);
  const auto drop_relu = [](auto& operation) {
    if constexpr (requires { operation.relu; }) return std::exchange(operation.relu, false);
    if constexpr (requires { operation.activation; }) {
      return std::exchange(operation.activation, Activation::kNone) == Activation::kRelu;
    }
    return false;
  };
  KernelSpec linear = spec_;
  if (!std::visit(drop_relu, linear.operation)) return values;
  const auto kernel = device_->operations().prepare(linear);
  const Floats before = LayerRun(*device_, linear, values, true).results(*kernel).at("output");
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (std::abs(before[i]) < 0.05F) values.output_gradient[i] = 0;
  }
  return values;
}

LayerResults LayerReference::results(const LayerValues& values, bool training) {
  return LayerRun(*device_, spec_, values, training).results(*kernel_);
}

}  // namespace paceline::selftest
