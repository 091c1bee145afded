#include "scheduler/checkpoint/model_collector.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "scheduler/checkpoint/checkpoint_format.h"
#include "scheduler/checkpoint/model_gist.h"

namespace paceline {

void ModelCollector::declare(const wire::Declaration& declaration) {
  for (const wire::Key& declared : declaration.keys()) {
    Key key{.name = declared.name(),
            .counter_name = declared.counter_name(),
            .layout = layout_of(declared),
            .saved = !declared.unsaved() && !declared.has_table(),
            .tensor = tensors_.size()};
    key.received.resize(layout_.chunks(layout_.add_key(element_count(key.layout.shape))));
    if (key.saved) tensors_.push_back({key.name, "F32", shape_in_file(key.layout)});
    if (!key.counter_name.empty()) tensors_.push_back({key.counter_name, "I64", {}});
    keys_.push_back(std::move(key));
  }
  plan_.reset();
  if (declaration.layout() != layout_.fingerprint()) {
    fail("the scheduler and the workers place chunks differently; are they the same build?");
  }
}

const SafetensorsPlan& ModelCollector::plan() {
  if (!plan_) plan_ = plan_safetensors(tensors_, model_gist(model_json_));
  return *plan_;
}

std::vector<FilePiece> ModelCollector::add(const wire::Weights& weights,
                                           const std::vector<Payload>& values) {
  if (weights.key() >= keys_.size() || weights.chunks_size() != std::ssize(values)) {
    fail("a server sent malformed weights");
  }
  Key& key = keys_[weights.key()];
  key.updates = weights.updates();
  key.trained = static_cast<UpdateRule>(weights.rule()) != UpdateRule::kAssign;
  std::vector<FilePiece> pieces;
  for (int i = 0; i < weights.chunks_size(); ++i) {
    const std::uint32_t chunk = weights.chunks(i);
    const std::span<const float> floats = values[i].values;
    if (chunk >= key.received.size() ||
        floats.size() != layout_.extent(weights.key(), chunk).count) {
      fail("a server sent a chunk that does not fit key '{}'", key.name);
    }
    if (!key.saved || key.received[chunk]) continue;
    key.received[chunk] = true;
    key.nonfinite.add(floats);
    const std::uint64_t within = layout_.extent(weights.key(), chunk).offset * sizeof(float);
    pieces.push_back({plan().offsets[key.tensor] + within, std::as_bytes(floats), values[i].owner});
  }
  return pieces;
}

Nonfinite ModelCollector::nonfinite() const {
  const bool network = !model_json_.empty();
  Nonfinite found;
  for (const Key& key : keys_) {
    if (key.nonfinite.is_divergence(network || key.updates > 0, network || key.trained))
      return {fmt::format("key '{}' holds a NaN or an infinity", key.name)};
    found.infinities += key.nonfinite.infinities;
  }
  return found;
}

void ModelCollector::complete(WeightsDraft& file) {
  for (const Key& key : keys_) {
    if (key.saved && std::count(key.received.begin(), key.received.end(), false) > 0)
      fail("the servers did not send all of key '{}'", key.name);
  }
  file.write(piece_of(0, plan().prefix));
  const auto read = [&](std::uint64_t offset, std::span<std::byte> bytes) {
    InputFile(file.contents()).read(offset, bytes);
  };
  const auto write = [&](std::uint64_t offset, std::vector<float> values) {
    file.write(piece_of(offset, std::move(values)));
  };
  for (const Key& key : keys_) {
    if (key.saved) reorder_in_file(key.layout, plan().offsets[key.tensor], read, write);
    if (key.counter_name.empty()) continue;
    file.write(
        piece_of(plan().offsets[key.tensor + (key.saved ? 1 : 0)], std::vector{key.updates}));
  }
  file.sync();
}

}  // namespace paceline
