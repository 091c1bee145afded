#include "worker/nn/replica.h"

#include <algorithm>
#include <array>
#include <limits>

#include "common/base/error.h"

namespace paceline {
namespace {

// factor * count + extra, or the largest number if that is too large.
std::uint64_t saturating(std::uint64_t factor, std::uint64_t count, std::uint64_t extra = 0) {
  constexpr std::uint64_t kMax = std::numeric_limits<std::uint64_t>::max();
  return count != 0 && factor > (kMax - extra) / count ? kMax : factor * count + extra;
}

ParameterPointers locate(const Graph& graph, const Layer& layer, float* flat) {
  ParameterPointers pointers;
  if (flat == nullptr) return pointers;
  // In the order of ParameterKind.
  const std::array by_kind{&pointers.weight, &pointers.bias, &pointers.weight,
                           &pointers.bias,   &pointers.mean, &pointers.variance};
  for (const std::size_t index : layer.parameters) {
    const Parameter& parameter = graph.parameters()[index];
    *by_kind.at(static_cast<std::size_t>(parameter.kind)) = flat + parameter.offset;
  }
  return pointers;
}

const void* locate_rounded(const Graph& graph, const Layer& layer, const ReplicaOptions& options) {
  if (options.rounded_weights == nullptr) return nullptr;
  for (const std::size_t index : layer.parameters) {
    const Parameter& parameter = graph.parameters()[index];
    if (parameter.kind != ParameterKind::kWeight) continue;
    return options.rounded_weights + parameter.offset * size_of(options.type);
  }
  return nullptr;
}

}  // namespace

KernelSpec layer_spec(const Graph& graph, const MemoryPlan& plan, std::size_t index,
                      const ReplicaOptions& options) {
  const Layer& layer = graph.layers()[index];
  const bool first = layer.inputs.empty();
  const bool wants_input_gradient = !first && plan.layers[layer.inputs[0]].gradient.has_value();
  return {.operation = layer.operation,
          .input = first ? graph.input() : graph.layers()[layer.inputs[0]].output,
          .output = layer.output,
          .batch = options.batch,
          .type = options.type,
          .accumulates = plan.layers[index].accumulates,
          .trains = wants_input_gradient || plan.layers[index].gradient.has_value(),
          .wants_input_gradient = wants_input_gradient,
          .mean = options.mean,
          .deviation = options.deviation,
          .label_smoothing = options.label_smoothing,
          .top_k = options.top_k};
}

Replica::Replica(Device& device, const Graph& graph, const ReplicaOptions& options)
    : batch_(std::max(options.batch, options.most_batch)),
      usual_batch_(options.batch),
      trains_(options.trains) {
  invariant(options.batch >= 1, "a replica needs a batch");
  invariant(options.weights != nullptr && (options.gradients != nullptr || !trains_),
            "a replica needs its parameter arrays");
  const MemoryPlan plan = plan_memory(graph, trains_);
  const std::vector<Layer>& layers = graph.layers();
  // Before the arena, as a device may need that room to try its kernels out.
  for (std::size_t i = 0; i < layers.size(); ++i) {
    KernelSpec spec = layer_spec(graph, plan, i, options);
    Stage& stage = stages_.emplace_back(Stage{.has_backward = spec.trains});
    // A GPU's kernel is fastest at the batch that it was tuned for.
    if (spec.batch < batch_ && !device.shares_host_memory()) {
      stage.usual = device.operations().prepare(spec);
    }
    spec.batch = batch_;
    stage.kernel = device.operations().prepare(spec);
  }

  const std::uint64_t unit = size_of(options.type) * batch_;
  arena_ = device.allocate(saturating(plan.size, unit));
  const auto output_of = [&](std::size_t i) { return arena_.get() + plan.layers[i].output * unit; };
  const auto gradient_of = [&](std::size_t i) {
    const std::optional<std::uint64_t> offset = plan.layers[i].gradient;
    return offset ? arena_.get() + *offset * unit : nullptr;
  };
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    Operands& operands = stages_[i].operands;
    operands = {.output = output_of(i),
                .parameters = locate(graph, layer, options.weights),
                .output_gradient = gradient_of(i),
                .gradients = locate(graph, layer, options.gradients)};
    operands.rounded_weights = locate_rounded(graph, layer, options);
    if (layer.inputs.empty()) continue;
    operands.input = output_of(layer.inputs[0]);
    operands.input_gradient = gradient_of(layer.inputs[0]);
    if (layer.inputs.size() > 1) operands.addend = output_of(layer.inputs[1]);
  }
}

std::uint64_t Replica::memory_needed(const Graph& graph, int batch, bool trains) {
  // Beside the arena, kernels keep the choices of pools and the divisors of local response norms,
  // and borrow room for one activation and for one convolution's weights, which may double.
  std::uint64_t kept_bytes = 0;
  std::uint64_t activation = 0;
  std::uint64_t weights = 0;
  for (const Layer& layer : graph.layers()) {
    const std::uint64_t size = layer.output.size();
    if (std::holds_alternative<MaxPool>(layer.operation)) kept_bytes += size;
    if (std::holds_alternative<LocalResponseNorm>(layer.operation))
      kept_bytes += 2 * size * sizeof(float);
    if (std::holds_alternative<Convolution>(layer.operation)) {
      activation = std::max(activation, size);
      weights = std::max<std::uint64_t>(weights, graph.parameters()[layer.parameters[0]].count);
    }
  }
  const std::uint64_t floats = plan_memory(graph, trains).size + activation;
  return saturating(floats * sizeof(float) + kept_bytes, batch, 2 * weights * sizeof(float));
}

void Replica::begin(const Pass& pass) {
  invariant(pass.live >= 1 && pass.live <= batch_, "the live count must fit the batch");
  pass_ = pass;
}

Kernel& Replica::kernel_of(const Stage& stage) const {
  return stage.usual && pass_.live <= usual_batch_ ? *stage.usual : *stage.kernel;
}

void Replica::forward(Stream& stream, std::size_t layer) {
  const Stage& stage = stages_.at(layer);
  kernel_of(stage).forward(stream, stage.operands, pass_);
}

void Replica::backward(Stream& stream, std::size_t layer) {
  invariant(trains_ && pass_.training, "backward needs a training pass");
  const Stage& stage = stages_.at(layer);
  if (stage.has_backward) kernel_of(stage).backward(stream, stage.operands, pass_);
}

}  // namespace paceline
