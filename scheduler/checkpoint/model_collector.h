#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "common/tensor/safetensors.h"
#include "proto/control.pb.h"
#include "scheduler/checkpoint/nonfinite.h"
#include "scheduler/checkpoint/weights_draft.h"

namespace paceline {

// Knows the job's keys, and where in the model file each chunk from the servers belongs. It keeps
// none of their values. Chunks may come in any order, and more than once.
class ModelCollector {
 public:
  explicit ModelCollector(int servers) : layout_(servers) {}

  // Throws Error if the workers' layout is not ours.
  void declare(const wire::Declaration& declaration);
  void describe(const std::string& model_json) { model_json_ = model_json; }
  const std::string& description() const { return model_json_; }

  // Returns what to write. Throws Error for chunks that do not fit their key.
  std::vector<FilePiece> add(const wire::Weights& weights, const std::vector<Payload>& values);

  // Those of the file, which has no tables.
  const std::vector<TensorHeader>& tensors() const { return tensors_; }
  bool empty() const { return tensors_.empty(); }
  // No key may be declared after this, or after `add`.
  std::uint64_t file_size() { return plan().size; }

  Nonfinite nonfinite() const;

  // Makes a file that has all of those pieces whole. A key that lies in another order in memory is
  // read back to be reordered, in slices if its first axis stays. Throws Error if a chunk is
  // missing.
  void complete(WeightsDraft& file);

 private:
  struct Key {
    std::string name;
    std::string counter_name;
    TensorLayout layout;
    bool saved = true;
    std::size_t tensor = 0;      // its first in the file: the weights if saved, then the counter
    std::vector<bool> received;  // by chunk
    std::uint64_t updates = 0;
    bool trained = false;  // by an optimizer
    NonfiniteCount nonfinite;
  };

  const SafetensorsPlan& plan();

  ChunkLayout layout_;
  std::string model_json_;
  std::vector<Key> keys_;
  std::vector<TensorHeader> tensors_;
  std::optional<SafetensorsPlan> plan_;
};

}  // namespace paceline
