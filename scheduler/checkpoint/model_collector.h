#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"

namespace paceline {

// Knows the job's keys, and puts their chunks back together from the servers. It needs memory for
// the model, and twice the largest key.
class ModelCollector {
 public:
  explicit ModelCollector(int servers) : layout_(servers) {}

  // Throws Error if the workers' layout is not ours.
  void declare(const wire::Declaration& declaration);

  // Throws Error for chunks that do not fit their key.
  void add(const wire::Weights& weights, const std::vector<Payload>& values);

  // Writes model.safetensors and model.json, unless there are no keys. Throws Error if a chunk is
  // missing, or if a model that `model_json` describes is not finite.
  void save(const std::filesystem::path& directory, const std::string& model_json) const;

 private:
  struct Key {
    wire::Key declared;
    std::vector<Payload> chunks;
    std::int64_t updates = 0;
  };

  void write_weights(const std::filesystem::path& path) const;

  ChunkLayout layout_;
  std::vector<Key> keys_;
};

}  // namespace paceline
