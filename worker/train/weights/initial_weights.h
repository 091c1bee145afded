#pragma once

// A network's weights, from safetensors in PyTorch's layouts or from MXNet's .params.

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "worker/nn/graph.h"

namespace paceline {

// The file that `path` stands for. That of a checkpoint is its model, which must be whole. That of
// a run directory is its model, or if the run has not finished, its newest checkpoint's. Throws
// Error.
std::filesystem::path find_weights(const std::filesystem::path& path);

// Whether the file holds exactly the network's tensors. Step counters are optional, and the
// "module." that DistributedDataParallel puts before every name is dropped. Throws Error if it
// cannot be read.
bool weights_fit(const Graph& graph, const std::filesystem::path& file);

// Fills `flat`, which has graph.parameter_floats() floats. Throws Error unless the weights fit and
// are finite. With `new_classifier`, the last layer's part is left as it is, whatever the file
// holds.
void load_weights(const Graph& graph, const std::filesystem::path& file, std::span<float> flat,
                  bool new_classifier = false);

// For weights whose outputs stood for the classes `before`, and are to stand for `now`. If those
// are the same in another order, moves the outputs to match. Other names may stand in their places,
// but a class that would get another's output throws UsageError.
void reorder_classes(const Graph& graph, const std::vector<std::string>& before,
                     const std::vector<std::string>& now, std::span<float> flat);

}  // namespace paceline
