#include "worker/nn/initializer.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "common/base/error.h"
#include "common/base/random.h"
#include "worker/nn/networks.h"
#include "worker/nn/orthogonal.h"

namespace paceline {
namespace {

// One weight tensor to fill. Fans include the area of the window.
struct Weights {
  std::span<float> values;
  std::span<float> bias;  // zeros so far; empty if the layer has none
  std::size_t outputs = 0;
  double fan_in = 0;
  double fan_out = 0;
  bool convolution = false;
  Random random;

  double mean_fan() const { return (fan_in + fan_out) / 2; }

  void normal(double deviation) {
    for (float& value : values) value = static_cast<float>(deviation * random.normal());
  }

  void uniform(double bound) { uniform(bound, values); }

  void uniform(double bound, std::span<float> target) {
    for (float& value : target) value = static_cast<float>(random.uniform(-bound, bound));
  }
};

using Rule = void (*)(Weights&);

void small_normal(Weights& w) { w.normal(0.01); }
void he_by_fan_in(Weights& w) { w.normal(std::sqrt(2 / w.fan_in)); }
void he_by_fan_out(Weights& w) { w.normal(std::sqrt(2 / w.fan_out)); }

// What PyTorch's layers do unless a model overrides it.
void pytorch_layer(Weights& w) {
  w.uniform(1 / std::sqrt(w.fan_in));
  w.uniform(1 / std::sqrt(w.fan_in), w.bias);
}

Rule default_rule(const std::string& network) {
  if (network == "alexnet") return small_normal;
  if (network == "alexnet-tv" || network == "convnet") return pytorch_layer;
  if (network == "vgg16")
    return [](Weights& w) { (w.convolution ? he_by_fan_out : small_normal)(w); };
  if (is_torchvision(network)) {
    return [](Weights& w) { (w.convolution ? he_by_fan_out : pytorch_layer)(w); };
  }
  return he_by_fan_in;
}

struct Scheme {
  std::string_view name;
  Rule rule;
};

constexpr std::array<Scheme, 7> kSchemes = {{
    {"xavier", [](Weights& w) { w.uniform(std::sqrt(3 / w.mean_fan())); }},
    {"msra", [](Weights& w) { w.normal(std::sqrt(2 / (1.0625 * w.mean_fan()))); }},
    {"orthogonal", [](Weights& w) { fill_orthogonal(w.values, w.outputs, 1.414F, w.random); }},
    {"normal", small_normal},
    {"uniform", [](Weights& w) { w.uniform(0.07); }},
    {"one", [](Weights& w) { std::ranges::fill(w.values, 1.0F); }},
    {"zero", [](Weights& w) { std::ranges::fill(w.values, 0.0F); }},
}};

Rule choose_rule(const std::string& scheme, const Graph& graph) {
  if (scheme == "default") return default_rule(graph.name());
  for (const Scheme& known : kSchemes) {
    if (known.name == scheme) return known.rule;
  }
  fail<UsageError>("there is no initializer '{}'.\nChoose --initializer from {}.", scheme,
                   fmt::join(initializer_names(), ", "));
}

// The parameter that silences each residual branch: the scale of the batch norm that ends it, or,
// in a pre-activation network, the weights of its last convolution. A zero scale there would sit
// before a ReLU, and never get a gradient.
std::vector<std::size_t> residual_gates(const Graph& graph) {
  std::vector<std::size_t> gates;
  for (const Layer& layer : graph.layers()) {
    if (layer.inputs.size() < 2) continue;
    const Layer& last = layer.parameters.empty() ? graph.layers()[layer.inputs[0]] : layer;
    gates.push_back(last.parameters.at(0));
  }
  if (gates.empty()) {
    fail<UsageError>("--zero-init-residual does not apply to {}, which has no residual blocks",
                     graph.name());
  }
  return gates;
}

}  // namespace

void initialize_parameters(const Graph& graph, const InitOptions& options, std::span<float> flat) {
  invariant(flat.size() == graph.parameter_floats(), "the array must hold all parameters");
  const Rule rule = choose_rule(options.scheme, graph);
  const std::vector<std::size_t> gates =
      options.zero_init_residual ? residual_gates(graph) : std::vector<std::size_t>{};
  const auto values_of = [&](std::size_t index) {
    return flat.subspan(graph.parameters()[index].offset, graph.parameters()[index].count);
  };

  std::ranges::fill(flat, 0.0F);
  for (std::size_t index = 0; index < graph.parameters().size(); ++index) {
    const Parameter& parameter = graph.parameters()[index];
    if (parameter.kind == ParameterKind::kNormScale ||
        parameter.kind == ParameterKind::kRunningVariance) {
      std::ranges::fill(values_of(index), 1.0F);
    }
    if (parameter.kind != ParameterKind::kWeight) continue;
    const Layer& layer = graph.layers()[parameter.layer];
    const Shape shape = shape_in_file(parameter.layout);
    const auto count = static_cast<double>(parameter.count);
    Weights weights{
        .values = values_of(index),
        .bias = layer.parameters.size() > 1 ? values_of(layer.parameters[1]) : std::span<float>{},
        .outputs = shape[0],
        .fan_in = count / static_cast<double>(shape[0]),
        .fan_out = count / static_cast<double>(shape[1]),
        .convolution = std::holds_alternative<Convolution>(layer.operation),
        .random = Random(derive_seed(options.seed, index))};
    rule(weights);
  }
  for (const std::size_t gate : gates) std::ranges::fill(values_of(gate), 0.0F);
}

std::vector<std::string> initializer_names() {
  std::vector<std::string> names = {"default"};
  for (const Scheme& scheme : kSchemes) names.emplace_back(scheme.name);
  return names;
}

}  // namespace paceline
