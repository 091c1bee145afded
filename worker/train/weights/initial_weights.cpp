#include "worker/train/weights/initial_weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "common/base/error.h"
#include "common/run/run_weights.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/update_kernels.h"
#include "worker/train/weights/params_file.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// The tensors of a file, by the names that they have in a network.
std::map<std::string, const TensorHeader*> by_name(const std::vector<TensorHeader>& tensors) {
  constexpr std::string_view kWrapper = "module.";
  const bool wrapped = std::ranges::all_of(
      tensors, [&](const TensorHeader& tensor) { return tensor.name.starts_with(kWrapper); });
  std::map<std::string, const TensorHeader*> named;
  for (const TensorHeader& tensor : tensors) {
    const bool marked =
        tensor.name.starts_with(kLearnedMark) || tensor.name.starts_with(kStatisticMark);
    const std::size_t prefix = wrapped ? kWrapper.size() : marked ? kLearnedMark.size() : 0;
    // Of two with one name, the second stays as it is, and is then found to be left over.
    if (!named.emplace(tensor.name.substr(prefix), &tensor).second) named[tensor.name] = &tensor;
  }
  return named;
}

// "fc1" for "fc1_weight" and for "fc1.bias".
std::string layer_of(const std::string& name) { return name.substr(0, name.find_last_of("._")); }

using Matches = std::vector<std::pair<const Parameter*, const TensorHeader*>>;

// Throws Error with the first thing that does not fit.
Matches match_tensors(const std::vector<TensorHeader>& tensors, const fs::path& path,
                      const Graph& graph, bool new_classifier) {
  const std::string misfit = fmt::format("{} does not fit {}", path.string(), graph.name());
  const std::size_t classifier = graph.parameters().back().layer;
  auto unused = by_name(tensors);
  Matches matches;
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
  return matches;
}

template <typename Reader>
void load_from(const Reader& file, const fs::path& path, const Graph& graph, std::span<float> flat,
               bool new_classifier) {
  for (const auto& [parameter, tensor] :
       match_tensors(file.tensors(), path, graph, new_classifier)) {
    const std::vector<float> values = file.read_floats(tensor->name);
    if (!all_finite(values)) {
      fail("'{}' in {} holds a NaN or an infinity", parameter->name, path.string());
    }
    to_memory_order(parameter->layout, values, flat.subspan(parameter->offset, parameter->count));
  }
}

}  // namespace

fs::path find_weights(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? weights_of_run(path) : path;
}

bool weights_fit(const Graph& graph, const fs::path& file) {
  const std::vector<TensorHeader> tensors =
      is_params_file(file) ? ParamsReader(file).tensors() : SafetensorsReader(file).tensors();
  try {
    match_tensors(tensors, file, graph, false);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void load_weights(const Graph& graph, const fs::path& file, std::span<float> flat,
                  bool new_classifier) {
  if (is_params_file(file)) return load_from(ParamsReader(file), file, graph, flat, new_classifier);
  load_from(SafetensorsReader(file), file, graph, flat, new_classifier);
}

void reorder_classes(const Graph& graph, const std::vector<std::string>& before,
                     const std::vector<std::string>& now, std::span<float> flat) {
  std::map<std::string_view, std::size_t> outputs;
  for (const std::string& name : before) outputs.emplace(name, outputs.size());
  const auto is_known = [&](const std::string& name) { return outputs.contains(name); };
  if (now.size() != before.size() || !std::ranges::all_of(now, is_known)) {
    for (std::size_t label = 0; label < now.size(); ++label) {
      if (!is_known(now[label]) || outputs[now[label]] == label) continue;
      fail<UsageError>(
          "--class-names makes '{}' class {}, and the first weights have it as class {}.\n  Drop "
          "--class-names to keep their classes, or pass --new-classifier.",
          now[label], label, outputs[now[label]]);
    }
    return;
  }
  for (const std::size_t index : graph.layers()[graph.parameters().back().layer].parameters) {
    const Parameter& parameter = graph.parameters()[index];
    const std::span<float> values = flat.subspan(parameter.offset, parameter.count);
    std::vector<float> old(parameter.count);
    to_file_order(parameter.layout, values, old);
    std::vector<float> moved = old;
    const std::size_t row = parameter.count / graph.classes();
    for (std::size_t label = 0; label < now.size(); ++label) {
      std::copy_n(&old[outputs[now[label]] * row], row, &moved[label * row]);
    }
    to_memory_order(parameter.layout, moved, values);
  }
}

}  // namespace paceline
