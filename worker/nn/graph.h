#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/tensor/tensor_layout.h"
#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline {

enum class ParameterKind : std::uint8_t {
  kWeight,
  kBias,
  kNormScale,
  kNormShift,
  kRunningMean,
  kRunningVariance,
};

// running = momentum * running + (1 - momentum) * the batch's statistic. PyTorch calls this 0.1.
inline constexpr float kStatisticsMomentum = 0.9F;

constexpr bool is_running_statistic(ParameterKind kind) {
  return kind == ParameterKind::kRunningMean || kind == ParameterKind::kRunningVariance;
}

struct Parameter {
  std::string name;
  TensorLayout layout;  // the file's order is PyTorch's
  ParameterKind kind = ParameterKind::kWeight;
  std::size_t offset = 0;  // in floats, in the flat array; a multiple of 16
  std::size_t count = 0;
  std::size_t layer = 0;  // the one layer that reads it
  // On a torchvision running mean, the name of the step counter that PyTorch keeps beside it.
  std::string counter_name;
};

struct Layer {
  std::string name;
  Operation operation;
  // Earlier layers: the input, then the addend if there is one. Empty for the first layer.
  std::vector<std::size_t> inputs;
  ImageShape output;                    // of one sample; empty for the loss
  std::vector<std::size_t> parameters;  // indices into Graph::parameters()
};

// A network, without any values. The first layer normalises the images and the last is the loss.
// GraphBuilder makes one.
class Graph {
 public:
  const std::string& name() const { return name_; }
  ImageShape input() const { return layers_.front().output; }
  int classes() const { return layers_[layers_.back().inputs.front()].output.channels; }

  // Both are in forward order.
  const std::vector<Layer>& layers() const { return layers_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }

  // The length of one flat array that holds all parameters, running statistics included.
  std::size_t parameter_floats() const { return parameter_floats_; }

 private:
  friend class GraphBuilder;

  std::string name_;
  std::vector<Layer> layers_;
  std::vector<Parameter> parameters_;
  std::size_t parameter_floats_ = 0;
};

}  // namespace paceline
