#include "worker/nn/graph_builder.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

constexpr std::size_t kParameterAlignment = 16;

const char* suffix(Naming naming, ParameterKind kind) {
  // In the order of ParameterKind.
  constexpr std::array kMxnet = {"_weight", "_bias",        "_gamma",
                                 "_beta",   "_moving_mean", "_moving_var"};
  constexpr std::array kPyTorch = {".weight", ".bias",         ".weight",
                                   ".bias",   ".running_mean", ".running_var"};
  return (naming == Naming::kMxnet ? kMxnet : kPyTorch).at(static_cast<std::size_t>(kind));
}

// Weights that are stored (outputs, height, width, channels), with channels second in the file.
TensorLayout channels_last(int outputs, ImageShape field) {
  const std::array sides = {outputs, field.height, field.width, field.channels};
  return {.shape = Shape(sides.begin(), sides.end()), .axis_order = {0, 3, 1, 2}};
}

}  // namespace

GraphBuilder::GraphBuilder(std::string network, Naming naming, ImageShape input) : naming_(naming) {
  graph_.name_ = std::move(network);
  graph_.layers_.push_back({"input", Normalize{}, {}, input});
}

std::size_t GraphBuilder::append(const std::string& name, const Operation& operation,
                                 std::vector<std::size_t> inputs) {
  const ImageShape input = shape(inputs.front());
  invariant(shape(inputs.back()) == input, "an addend has the shape of the input");
  graph_.layers_.push_back({name, operation, std::move(inputs), output_shape(operation, input)});
  return graph_.layers_.size() - 1;
}

Parameter& GraphBuilder::attach(ParameterKind kind, TensorLayout layout) {
  Layer& layer = graph_.layers_.back();
  const std::size_t count = element_count(layout.shape);
  layer.parameters.push_back(graph_.parameters_.size());
  graph_.parameters_.push_back({.name = layer.name + suffix(naming_, kind),
                                .layout = std::move(layout),
                                .kind = kind,
                                .offset = graph_.parameter_floats_,
                                .count = count,
                                .layer = graph_.layers_.size() - 1});
  graph_.parameter_floats_ +=
      (count + kParameterAlignment - 1) / kParameterAlignment * kParameterAlignment;
  return graph_.parameters_.back();
}

void GraphBuilder::attach_by_channel(ParameterKind kind) {
  const Layer& layer = graph_.layers_.back();
  Parameter& parameter =
      attach(kind, {.shape = {static_cast<std::uint64_t>(layer.output.channels)}});
  if (kind == ParameterKind::kRunningMean && naming_ == Naming::kPyTorch) {
    parameter.counter_name = layer.name + ".num_batches_tracked";
  }
}

void GraphBuilder::require_fit(const std::string& name, std::size_t input,
                               const Window& window) const {
  const ImageShape in = shape(input);
  const int slack = 2 * window.padding - window.size;
  if (std::min(in.height, in.width) + slack < 0) {
    fail<UsageError>(
        "images of {0}x{1} are too small for {2}: they have shrunk to {3}x{4} at layer {5}, whose "
        "window is {6}x{6}.\nRaise --image-shape, or choose another --network.",
        graph_.input().height, graph_.input().width, graph_.name_, in.height, in.width, name,
        window.size);
  }
}

std::size_t GraphBuilder::convolution(const std::string& name, std::size_t input,
                                      const Convolution& operation) {
  require_fit(name, input, operation.window);
  const std::size_t layer = append(name, operation, {input});
  const int size = operation.window.size;
  attach(ParameterKind::kWeight,
         channels_last(operation.channels, {shape(input).channels, size, size}));
  if (operation.bias) attach_by_channel(ParameterKind::kBias);
  return layer;
}

std::size_t GraphBuilder::dense(const std::string& name, std::size_t input,
                                const Dense& operation) {
  const std::size_t layer = append(name, operation, {input});
  const ImageShape in = shape(input);
  const Shape matrix = {static_cast<std::uint64_t>(operation.units), in.size()};
  TensorLayout layout{.shape = matrix};
  if (in.height > 1 || in.width > 1) {
    // PyTorch and MXNet flatten with the channel first.
    layout = channels_last(operation.units, in);
    layout.file_shape = matrix;
  }
  attach(ParameterKind::kWeight, std::move(layout));
  attach_by_channel(ParameterKind::kBias);
  return layer;
}

std::size_t GraphBuilder::batch_norm(const std::string& name, std::size_t input,
                                     BatchNorm operation, std::optional<std::size_t> addend) {
  operation.adds = addend.has_value();
  const std::size_t layer =
      append(name, operation, addend ? std::vector{input, *addend} : std::vector{input});
  attach_by_channel(ParameterKind::kNormScale);
  attach_by_channel(ParameterKind::kNormShift);
  attach_by_channel(ParameterKind::kRunningMean);
  attach_by_channel(ParameterKind::kRunningVariance);
  return layer;
}

std::size_t GraphBuilder::add(const std::string& name, std::size_t input, std::size_t addend) {
  return append(name, Add{}, {input, addend});
}

std::size_t GraphBuilder::max_pool(const std::string& name, std::size_t input,
                                   const Window& window) {
  require_fit(name, input, window);
  return append(name, MaxPool{window}, {input});
}

std::size_t GraphBuilder::local_response_norm(const std::string& name, std::size_t input,
                                              const LocalResponseNorm& operation) {
  return append(name, operation, {input});
}

std::size_t GraphBuilder::average_pool(const std::string& name, std::size_t input, int side) {
  if (shape(input).height == side && shape(input).width == side) return input;
  return append(name, AdaptiveAveragePool{side}, {input});
}

std::size_t GraphBuilder::dropout(const std::string& name, std::size_t input, float rate) {
  if (rate == 0) return input;
  return append(name, Dropout{rate, graph_.layers_.size()}, {input});
}

Graph GraphBuilder::finish(std::size_t logits) {
  append("loss", SoftmaxLoss{}, {logits});
  return std::move(graph_);
}

}  // namespace paceline
