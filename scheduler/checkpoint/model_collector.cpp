#include "scheduler/checkpoint/model_collector.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "scheduler/checkpoint/checkpoint_files.h"

namespace paceline {

void ModelCollector::declare(const wire::Declaration& declaration) {
  for (const wire::Key& key : declaration.keys()) {
    layout_.add_key(element_count(layout_of(key).shape));
    keys_.push_back(
        {key.name(), key.counter_name(), layout_of(key), {}, {ChunkedArray()}, {}, key.unsaved()});
  }
  if (declaration.layout() != layout_.fingerprint()) {
    fail("the scheduler and the workers place chunks differently; are they the same build?");
  }
}

void ModelCollector::add(const wire::Weights& weights, const std::vector<Payload>& values) {
  if (weights.key() >= keys_.size() || weights.chunks_size() != std::ssize(values)) {
    fail("a server sent malformed weights");
  }
  KeyState& key = keys_[weights.key()];
  key.counts = {{.rule = static_cast<UpdateRule>(weights.rule()), .updates = weights.updates()}};
  ChunkedArray& chunks = key.arrays.front();
  chunks.resize(layout_.chunks(weights.key()));
  for (int i = 0; i < weights.chunks_size(); ++i) {
    const std::uint32_t chunk = weights.chunks(i);
    if (chunk >= chunks.size() ||
        values[i].values.size() != layout_.extent(weights.key(), chunk).count) {
      fail("a server sent a chunk that does not fit key '{}'", key.name);
    }
    chunks[chunk] = values[i];
  }
}

bool ModelCollector::empty() const {
  return std::ranges::all_of(
      keys_, [](const KeyState& key) { return key.unsaved && key.counter_name.empty(); });
}

void ModelCollector::save(const std::filesystem::path& path, const std::string& model_json) const {
  for (const KeyState& key : keys_) {
    std::uint64_t count = 0;
    for (const Payload& chunk : key.arrays.front()) count += chunk.values.size();
    if (!key.unsaved && count != element_count(key.layout.shape)) {
      fail("the servers did not send all of key '{}'", key.name);
    }
  }
  write_weights(keys_, path, model_json);
}

}  // namespace paceline
