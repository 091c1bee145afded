#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "proto/control.pb.h"
#include "scheduler/checkpoint/checkpoint.h"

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

  // Whether a file would have no tensors.
  bool empty() const;

  const std::vector<KeyState>& keys() const { return keys_; }

  // Throws Error if a chunk is missing.
  void save(const std::filesystem::path& path, const std::string& model_json) const;

 private:
  ChunkLayout layout_;
  std::vector<KeyState> keys_;
};

}  // namespace paceline
