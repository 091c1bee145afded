#pragma once

// model.json, which tells what a file of weights expects. docs/reference/checkpoints.md has its
// fields.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "common/run/checkpoint_manifest.h"
#include "worker/nn/graph.h"
#include "worker/train/config/inheritance.h"
#include "worker/train/config/settings.h"

namespace paceline {

std::string format_model_json(const Settings& settings, const Graph& graph,
                              std::vector<std::string> class_names, int label_offset);

// What ties the description of a .params file to that file.
struct ParamsStamp {
  std::string run;  // that wrote both
  Checksum checksum;
};

std::string with_stamp(const std::string& model_json, const ParamsStamp& stamp);

struct ModelDescription {
  Inheritance inheritance;
  std::optional<ParamsStamp> stamp;
};

// Where the description of a file of weights is, if it has one: model.json for model.safetensors.
inline std::filesystem::path description_path(std::filesystem::path weights) {
  return weights.replace_extension(".json");
}

// None if there is no such file, or it is another program's JSON. Throws Error if it cannot be
// read, is damaged, or has a later format.
std::optional<ModelDescription> read_model_json(const std::filesystem::path& path);

// What a safetensors file says of itself: most of the model.json that it was saved with. Throws
// likewise.
std::optional<ModelDescription> read_embedded_description(const std::filesystem::path& weights);

}  // namespace paceline
