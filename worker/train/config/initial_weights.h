#pragma once

// A network's weights in files. `flat` has graph.parameter_floats() floats.

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "worker/nn/graph.h"

namespace paceline {

// Fills `flat` from safetensors in PyTorch's layouts, MXNet's .params, a checkpoint, or a run
// directory: its model, or else its newest good checkpoint. Throws Error unless that holds exactly
// the network's tensors, all finite. Step counters are optional, and the "module." that
// DistributedDataParallel puts before every name is dropped.
//
// With `new_classifier`, the last layer's part of `flat` is left as it is, whatever the file holds.
void load_weights(const Graph& graph, const std::filesystem::path& path, std::span<float> flat,
                  bool new_classifier = false);

// Such as PREFIX-0003.params.
std::filesystem::path params_path(const std::string& prefix, std::uint64_t epoch);

// Writes what MXNet's save_checkpoint would, atomically, and makes the folder if need be.
void save_params(const Graph& graph, std::span<const float> flat,
                 const std::filesystem::path& path);

}  // namespace paceline
