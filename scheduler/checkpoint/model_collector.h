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

  bool empty() const { return keys_.empty(); }

  // The name of a key that holds a NaN or an infinity, or "".
  std::string find_nonfinite() const;

  // Writes safetensors. Throws Error if a chunk is missing.
  void write(const std::filesystem::path& path) const;

  // One line for each key of `declaration`, the latest one: its bytes on each server.
  std::vector<std::string> placement(const wire::Declaration& declaration) const;

 private:
  struct Key {
    wire::Key declared;
    std::vector<Payload> chunks;
    std::int64_t updates = 0;
  };

  ChunkLayout layout_;
  std::vector<Key> keys_;
};

}  // namespace paceline
