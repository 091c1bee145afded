#include "worker/nn/memory_plan.h"

#include <algorithm>
#include <map>

#include "common/base/error.h"

namespace paceline {
namespace {

constexpr std::uint64_t kAlignment = 32;

// An array, and the first and last moments at which it is used. With n layers, moment i is the
// forward of layer i, and moment 2n - 1 - i is its backward.
struct Buffer {
  std::uint64_t size = 0;
  std::size_t first = 0;
  std::size_t last = 0;
  std::uint64_t offset = 0;

  void use_at(std::size_t moment) { last = std::max(last, moment); }
};

class Lifetimes {
 public:
  // Buffer i is the output of layer i; gradients follow.
  std::vector<Buffer> buffers;
  std::vector<std::optional<std::size_t>> gradient_of;
  std::vector<bool> accumulates;

  Lifetimes(const std::vector<Layer>& layers, bool trains)
      : gradient_of(layers.size()), accumulates(layers.size()) {
    const std::size_t end = 2 * layers.size();
    // Whether a parameter lies at or before each layer, so that its output's gradient matters.
    std::vector<bool> learns(layers.size());
    for (std::size_t i = 0; i < layers.size(); ++i) {
      open(layers[i], i);
      learns[i] = !layers[i].parameters.empty();
      for (const std::size_t input : layers[i].inputs) {
        buffers[input].use_at(i);
        learns[i] = learns[i] || learns[input];
      }
    }
    buffers[layers.back().inputs.front()].use_at(end);
    if (!trains) return;
    for (std::size_t i = layers.size(); i-- > 0;) {
      if (learns[i]) trace_backward(layers, i, end - 1 - i, learns);
    }
  }

 private:
  std::size_t open(const Layer& layer, std::size_t moment) {
    const std::uint64_t size = (layer.output.size() + kAlignment - 1) / kAlignment * kAlignment;
    buffers.push_back({size, moment, moment});
    return buffers.size() - 1;
  }

  void trace_backward(const std::vector<Layer>& layers, std::size_t i, std::size_t moment,
                      const std::vector<bool>& learns) {
    const Layer& layer = layers[i];
    const std::size_t input = layer.inputs.front();
    const BackwardReads reads = backward_reads(layer.operation);
    if (reads.input) buffers[input].use_at(moment);
    if (reads.output) buffers[i].use_at(moment);

    const std::optional<std::size_t> own = gradient_of[i];
    invariant(own || i + 1 == layers.size(), "every layer leads to the loss");
    if (own) buffers[*own].use_at(moment);

    if (layer.inputs.size() > 1 && learns[layer.inputs[1]]) {
      invariant(!gradient_of[layer.inputs[1]], "a sum is the last layer that reads its addend");
      gradient_of[layer.inputs[1]] = own;
    }
    if (!learns[input]) return;
    if (gradient_of[input]) {
      invariant(layer.inputs.size() == 1 && (std::holds_alternative<Convolution>(layer.operation) ||
                                             std::holds_alternative<BatchNorm>(layer.operation)),
                "only a convolution or a plain batch norm adds to its input's gradient");
      accumulates[i] = true;
    } else {
      gradient_of[input] = open(layers[input], moment);
    }
  }
};

// Gives each buffer, from the largest down, the lowest place that is free throughout its life.
// Returns the size of the whole.
std::uint64_t assign_offsets(std::vector<Buffer>& buffers) {
  std::multimap<std::uint64_t, Buffer*, std::greater<>> by_size;
  for (Buffer& buffer : buffers) by_size.emplace(buffer.size, &buffer);

  std::multimap<std::uint64_t, const Buffer*> placed;
  std::uint64_t total = 0;
  for (const auto& [size, buffer] : by_size) {
    for (const auto& [offset, other] : placed) {
      if (other->last < buffer->first || buffer->last < other->first) continue;
      if (buffer->offset + size <= offset) break;
      buffer->offset = std::max(buffer->offset, offset + other->size);
    }
    placed.emplace(buffer->offset, buffer);
    total = std::max(total, buffer->offset + size);
  }
  return total;
}

}  // namespace

MemoryPlan plan_memory(const Graph& graph, bool trains) {
  Lifetimes lifetimes(graph.layers(), trains);
  MemoryPlan plan{.size = assign_offsets(lifetimes.buffers)};
  for (std::size_t i = 0; i < graph.layers().size(); ++i) {
    LayerPlan layer{.output = lifetimes.buffers[i].offset, .accumulates = lifetimes.accumulates[i]};
    if (const auto gradient = lifetimes.gradient_of[i])
      layer.gradient = lifetimes.buffers[*gradient].offset;
    plan.layers.push_back(layer);
  }
  return plan;
}

}  // namespace paceline
