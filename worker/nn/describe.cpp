#include "worker/nn/describe.h"

#include <fmt/core.h>

#include <array>

#include "common/base/json.h"

namespace paceline {
namespace {

// The double that prints as briefly as the float does: 1e-05, not 9.999999747e-06.
double brief(float value) { return parse_json(fmt::format("{}", value)).get<double>(); }

const char* name_of(Activation activation) {
  return std::array{"none", "relu", "tanh"}.at(static_cast<std::size_t>(activation));
}

const char* role_of(ParameterKind kind) {
  return std::array{"weight", "bias", "weight", "bias", "running_mean", "running_variance"}.at(
      static_cast<std::size_t>(kind));
}

Json with_window(Json json, const Window& window) {
  json.update({{"size", window.size}, {"stride", window.stride}, {"padding", window.padding}});
  return json;
}

struct Attributes {
  Json operator()(const Normalize& /*op*/) const { return {{"type", "normalize"}}; }
  Json operator()(const Convolution& op) const {
    return with_window({{"type", "convolution"}, {"activation", name_of(op.activation)}},
                       op.window);
  }
  Json operator()(const Dense& op) const {
    return {{"type", "dense"}, {"activation", name_of(op.activation)}};
  }
  Json operator()(const BatchNorm& op) const {
    return {{"type", "batch_norm"},
            {"activation", name_of(op.relu ? Activation::kRelu : Activation::kNone)},
            {"epsilon", brief(op.epsilon)},
            {"fixed_scale", op.fixed_scale}};
  }
  Json operator()(const Add& /*op*/) const { return {{"type", "add"}}; }
  Json operator()(const MaxPool& op) const {
    return with_window({{"type", "max_pool"}}, op.window);
  }
  Json operator()(const AdaptiveAveragePool& /*op*/) const {
    return {{"type", "adaptive_average_pool"}};
  }
  Json operator()(const LocalResponseNorm& op) const {
    return {{"type", "local_response_norm"},
            {"size", op.size},
            {"alpha", brief(op.alpha)},
            {"beta", brief(op.beta)},
            {"k", brief(op.k)}};
  }
  Json operator()(const Dropout& op) const {
    return {{"type", "dropout"}, {"rate", brief(op.rate)}};
  }
  Json operator()(const SoftmaxLoss& /*op*/) const { return {{"type", "softmax_loss"}}; }
};

}  // namespace

std::string describe_json(const Graph& graph) {
  Json layers = Json::array();
  for (const Layer& layer : graph.layers()) {
    Json json = {{"name", layer.name}};
    json.update(std::visit(Attributes{}, layer.operation));
    json["inputs"] = Json::array();
    for (const std::size_t input : layer.inputs)
      json["inputs"].push_back(graph.layers()[input].name);
    if (layer.output.size() != 0) {
      json["output"] = {layer.output.channels, layer.output.height, layer.output.width};
    }
    for (const std::size_t index : layer.parameters) {
      const Parameter& parameter = graph.parameters()[index];
      json["parameters"][role_of(parameter.kind)] = parameter.name;
    }
    layers.push_back(std::move(json));
  }
  return to_line(layers);
}

}  // namespace paceline
