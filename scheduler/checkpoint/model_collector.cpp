#include "scheduler/checkpoint/model_collector.h"

#include <algorithm>
#include <numeric>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/protocol/wire_conversion.h"
#include "common/run/run_directory.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/update_kernels.h"
#include "scheduler/checkpoint/checkpoint.h"

namespace paceline {

void ModelCollector::declare(const wire::Declaration& declaration) {
  for (const wire::Key& key : declaration.keys()) {
    layout_.add_key(element_count(layout_of(key).shape));
    keys_.push_back({.declared = key});
  }
  if (declaration.layout() != layout_.fingerprint()) {
    fail("the scheduler and the workers place chunks differently; are they the same build?");
  }
}

void ModelCollector::add(const wire::Weights& weights, const std::vector<Payload>& values) {
  if (weights.key() >= keys_.size() || weights.chunks_size() != std::ssize(values)) {
    fail("a server sent malformed weights");
  }
  Key& key = keys_[weights.key()];
  key.chunks.resize(layout_.chunks(weights.key()));
  key.updates = static_cast<std::int64_t>(weights.updates());
  for (int i = 0; i < weights.chunks_size(); ++i) {
    const std::uint32_t chunk = weights.chunks(i);
    if (chunk >= key.chunks.size() ||
        values[i].values.size() != layout_.extent(weights.key(), chunk).count) {
      fail("a server sent a chunk that does not fit key '{}'", key.declared.name());
    }
    key.chunks[chunk] = values[i];
  }
}

void ModelCollector::save(const std::filesystem::path& directory,
                          const std::string& model_json) const {
  if (keys_.empty()) return;
  for (const Key& key : keys_) {
    if (model_json.empty() || std::ranges::all_of(key.chunks, all_finite, &Payload::values))
      continue;
    fail("key '{}' ended with a NaN or an infinity, so the model was not saved",
         key.declared.name());
  }
  write_weights(directory / kWeightsFile);
  if (!model_json.empty()) return write_file_atomically(directory / kModelFile, model_json);
  std::error_code ignored;
  std::filesystem::remove(directory / kModelFile, ignored);
}

void ModelCollector::write_weights(const std::filesystem::path& path) const {
  std::vector<TensorHeader> headers;
  std::vector<const Key*> owners;
  for (const Key& key : keys_) {
    if (!key.declared.unsaved()) {
      headers.push_back({key.declared.name(), "F32", shape_in_file(layout_of(key.declared))});
      owners.push_back(&key);
    }
    if (key.declared.counter_name().empty()) continue;
    headers.push_back({key.declared.counter_name(), "I64", {}});
    owners.push_back(&key);
  }
  std::vector<float> values;
  std::vector<float> scratch;
  write_safetensors(path, headers, [&](std::size_t index) -> std::span<const std::byte> {
    const Key& key = *owners[index];
    if (headers[index].dtype == "I64") return std::as_bytes(std::span(&key.updates, 1));
    const TensorLayout layout = layout_of(key.declared);
    const auto count =
        std::transform_reduce(key.chunks.begin(), key.chunks.end(), std::uint64_t{0}, std::plus(),
                              [](const Payload& chunk) { return chunk.values.size(); });
    if (count != element_count(layout.shape)) {
      fail("the servers did not send all of key '{}'", key.declared.name());
    }
    values.resize(count);
    flatten(key.chunks, layout, values, scratch);
    return std::as_bytes(std::span(values));
  });
}

}  // namespace paceline
