#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "worker/nn/graph.h"

namespace paceline {

// Whose names parameters get: "fc1_weight" or "fc.weight".
enum class Naming : std::uint8_t { kMxnet, kPyTorch };

// Adds layers in forward order. Each call takes the indices of earlier layers and returns the new
// layer's. A window that does not fit its input throws UsageError.
class GraphBuilder {
 public:
  // The layer that yields the normalised images.
  static constexpr std::size_t kImages = 0;

  GraphBuilder(std::string network, Naming naming, ImageShape input);

  ImageShape shape(std::size_t layer) const { return graph_.layers_[layer].output; }

  std::size_t convolution(const std::string& name, std::size_t input, const Convolution& operation);
  std::size_t dense(const std::string& name, std::size_t input, const Dense& operation);
  // Sets `operation.adds` from `addend`.
  std::size_t batch_norm(const std::string& name, std::size_t input, BatchNorm operation,
                         std::optional<std::size_t> addend = {});
  std::size_t add(const std::string& name, std::size_t input, std::size_t addend);
  std::size_t max_pool(const std::string& name, std::size_t input, const Window& window);
  std::size_t local_response_norm(const std::string& name, std::size_t input,
                                  const LocalResponseNorm& operation = {});

  // These two return `input` where the layer would change nothing.
  std::size_t average_pool(const std::string& name, std::size_t input, int side);
  std::size_t dropout(const std::string& name, std::size_t input, float rate);

  // Adds the loss, and leaves the builder empty.
  Graph finish(std::size_t logits);

 private:
  std::size_t append(const std::string& name, const Operation& operation,
                     std::vector<std::size_t> inputs);
  // Gives the newest layer a parameter.
  Parameter& attach(ParameterKind kind, TensorLayout layout);
  void attach_by_channel(ParameterKind kind);
  void require_fit(const std::string& name, std::size_t input, const Window& window) const;

  Naming naming_;
  Graph graph_;
};

}  // namespace paceline
