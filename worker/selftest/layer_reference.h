#pragma once

#include <memory>
#include <string>

#include "worker/selftest/layer_run.h"

namespace paceline::selftest {

// With the settings of the input and the loss filled in, so that they have an effect.
KernelSpec with_test_settings(KernelSpec spec);

std::string layer_name(const Operation& operation, ImageShape input, bool accumulates);

// The relative error that rounding explains.
double error_limit(const Operation& operation, DType type);

// A layer on a CPU device in float32, whatever the type of `spec`.
class LayerReference {
 public:
  explicit LayerReference(KernelSpec spec);

  // Operands on which rounding cannot change what a ReLU passes back.
  LayerValues values(int samples);

  LayerResults results(const LayerValues& values, bool training);

 private:
  KernelSpec spec_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Kernel> kernel_;
};

}  // namespace paceline::selftest
