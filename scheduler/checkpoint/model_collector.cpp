#include "scheduler/checkpoint/model_collector.h"

#include <algorithm>
#include <numeric>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/wire_conversion.h"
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

std::string ModelCollector::find_nonfinite() const {
  for (const Key& key : keys_) {
    for (const Payload& chunk : key.chunks) {
      if (!all_finite(chunk.values)) return key.declared.name();
    }
  }
  return "";
}

void ModelCollector::write(const std::filesystem::path& path) const {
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

std::vector<std::string> ModelCollector::placement(const wire::Declaration& declaration) const {
  std::vector<std::string> lines;
  for (std::uint32_t key = layout_.keys() - declaration.keys_size(); key < layout_.keys(); ++key) {
    std::string line = fmt::format("  {:<40}", keys_[key].declared.name());
    for (int server = 0; server < layout_.servers(); ++server) {
      if (const std::uint64_t elements = layout_.elements_on(key, server); elements > 0) {
        line += fmt::format("  server {}: {}", server, format_bytes(elements * sizeof(float)));
      }
    }
    lines.push_back(line);
  }
  return lines;
}

}  // namespace paceline
