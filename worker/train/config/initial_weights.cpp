#include "worker/train/config/initial_weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/program/console.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/checkpoint_manifest.h"
#include "common/run/run_directory.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/update_kernels.h"
#include "worker/train/config/params_file.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLearned = "arg:";
constexpr std::string_view kStatistic = "aux:";

// A run that has not finished may still have the model of the one that it replaces or extends.
bool has_current_model(const fs::path& run) {
  std::error_code ignored;
  if (!fs::exists(run / kWeightsFile, ignored)) return false;
  const Json summary = read_json(run / kSummaryFile);
  return (summary.is_object() && summary.value("status", Json()) == "ok") ||
         CheckpointFolder(run).list().empty();
}

fs::path weights_in(const fs::path& folder) {
  if (!is_checkpoint(folder) && has_current_model(folder)) return folder / kWeightsFile;
  std::vector<fs::path> checkpoints;
  try {
    checkpoints = require_checkpoints(folder);
  } catch (const Error&) {
    fail("{} is a folder with neither {} nor a checkpoint", folder.string(), kWeightsFile);
  }
  for (std::size_t index = 0;; ++index) {
    const std::string name = checkpoints[index];
    try {
      verify_checkpoint(name);
      return checkpoints[index] / kWeightsFile;
    } catch (const NewerFormat& error) {
      fail("cannot use {}: {}", name, error.what());
    } catch (const Error& error) {
      if (index + 1 == checkpoints.size()) fail("{} is damaged: {}", name, error.what());
      warn(fmt::format("{} is damaged: {}. Falling back to {}.", name, error.what(),
                       checkpoints[index + 1].string()));
    }
  }
}

// The tensors of a file, by the names that they have in a network.
std::map<std::string, const TensorHeader*> by_name(const std::vector<TensorHeader>& tensors) {
  constexpr std::string_view kWrapper = "module.";
  const bool wrapped = std::ranges::all_of(
      tensors, [&](const TensorHeader& tensor) { return tensor.name.starts_with(kWrapper); });
  std::map<std::string, const TensorHeader*> named;
  for (const TensorHeader& tensor : tensors) {
    const bool marked = tensor.name.starts_with(kLearned) || tensor.name.starts_with(kStatistic);
    const std::size_t prefix = wrapped ? kWrapper.size() : marked ? kLearned.size() : 0;
    // Of two with one name, the second stays as it is, and is then found to be left over.
    if (!named.emplace(tensor.name.substr(prefix), &tensor).second) named[tensor.name] = &tensor;
  }
  return named;
}

// "fc1" for "fc1_weight" and for "fc1.bias".
std::string layer_of(const std::string& name) { return name.substr(0, name.find_last_of("._")); }

template <typename Reader>
void load_from(const Reader& file, const fs::path& path, const Graph& graph, std::span<float> flat,
               bool new_classifier) {
  const std::string misfit = fmt::format("{} does not fit {}", path.string(), graph.name());
  const std::size_t classifier = graph.parameters().back().layer;
  auto unused = by_name(file.tensors());
  std::vector<std::pair<const Parameter*, const TensorHeader*>> matches;
  bool classifier_found = false;
  for (const Parameter& parameter : graph.parameters()) {
    const auto entry = unused.extract(parameter.name);
    if (!parameter.counter_name.empty()) unused.erase(parameter.counter_name);
    const bool last = parameter.layer == classifier;
    classifier_found = classifier_found || (last && entry);
    if (last && new_classifier) continue;
    const char* advice = last ? "\n  To fine-tune for other classes, pass --new-classifier." : "";
    if (!entry) fail("{}: it has no tensor '{}'{}", misfit, parameter.name, advice);
    const TensorHeader* tensor = entry.mapped();
    if (const Shape shape = shape_in_file(parameter.layout); tensor->shape != shape) {
      fail(
          "{}: '{}' has shape ({}) in the file and ({}) in the network.\n  Check --network, "
          "--num-classes and --image-shape.{}",
          misfit, parameter.name, fmt::join(tensor->shape, ", "), fmt::join(shape, ", "), advice);
    }
    matches.emplace_back(&parameter, tensor);
  }
  // A model that was fine-tuned before may have its classifier under another name.
  const bool renamed_classifier =
      new_classifier && !classifier_found && !unused.empty() && unused.size() <= 2 &&
      layer_of(unused.begin()->first) == layer_of(unused.rbegin()->first);
  if (!unused.empty() && !renamed_classifier) {
    fail("{}: the network has no '{}'", misfit, unused.begin()->second->name);
  }
  for (const auto& [parameter, tensor] : matches) {
    const std::vector<float> values = file.read_floats(tensor->name);
    if (!all_finite(values)) {
      fail("'{}' in {} holds a NaN or an infinity", parameter->name, path.string());
    }
    to_memory_order(parameter->layout, values, flat.subspan(parameter->offset, parameter->count));
  }
}

}  // namespace

void load_weights(const Graph& graph, const fs::path& path, std::span<float> flat,
                  bool new_classifier) {
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? weights_in(path) : path;
  if (is_params_file(file)) return load_from(ParamsReader(file), file, graph, flat, new_classifier);
  load_from(SafetensorsReader(file), file, graph, flat, new_classifier);
}

fs::path params_path(const std::string& prefix, std::uint64_t epoch) {
  return fmt::format("{}-{:04}.params", prefix, epoch);
}

void save_params(const Graph& graph, std::span<const float> flat, const fs::path& path) {
  std::vector<TensorHeader> tensors;
  for (const Parameter& parameter : graph.parameters()) {
    const std::string mark(is_running_statistic(parameter.kind) ? kStatistic : kLearned);
    tensors.push_back({mark + parameter.name, "F32", shape_in_file(parameter.layout)});
  }
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  std::vector<float> values;
  write_params(path, tensors, [&](std::size_t index) -> std::span<const float> {
    const Parameter& parameter = graph.parameters()[index];
    values.resize(parameter.count);
    to_file_order(parameter.layout, flat.subspan(parameter.offset, parameter.count), values);
    return values;
  });
}

}  // namespace paceline
