#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/base/page_pool.h"
#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "common/tensor/update_rule.h"

namespace paceline {

// The float32 weights and optimizer state of one key's chunks on one server. A slot is a chunk's
// place among those. Different threads may work on different slots, except in `reserve` and
// `restore`.
class ShardKey {
 public:
  struct History {
    std::uint64_t updates = 0;
    std::uint64_t under_rule = 0;
    UpdateRule rule = UpdateRule::kAssign;
    int arrays = 0;  // of state that the rule has used; any others are zero
  };

  // `pool` must outlive the key.
  ShardKey(std::string name, const ChunkLayout& layout, std::uint32_t key, int server,
           PagePool& pool, bool exported = true);

  const std::string& name() const { return name_; }
  bool exported() const { return exported_; }  // the model file needs something of it
  std::uint32_t slots() const { return static_cast<std::uint32_t>(chunks_.size()); }
  std::uint32_t chunk(std::uint32_t slot) const { return chunks_[slot]; }

  // Throws Error if this server does not hold the chunk.
  std::uint32_t slot_of(std::uint32_t chunk) const;

  std::span<float> weights(std::uint32_t slot) const;
  const History& history(std::uint32_t slot) const { return histories_[slot]; }
  std::uint64_t updates(std::uint32_t slot) const { return histories_[slot].updates; }

  // `array` is below the history's count.
  std::span<float> state(std::uint32_t slot, int array) const { return piece(state_[array], slot); }

  // Sets the weights, as of `updates` earlier updates.
  void assign(std::uint32_t slot, std::span<const float> values, std::uint64_t updates);

  // An array other than the values. It may lie in `scratch`, which is at least a chunk long.
  std::span<const float> read_state(std::uint32_t slot, KeyArray array,
                                    std::span<float> scratch) const;

  // Sets such an array, as `rule` would have left it; state of another rule is lost. There must be
  // room for two arrays. Throws Error for values that no update could have left.
  void write_state(std::uint32_t slot, KeyArray array, UpdateRule rule,
                   std::span<const float> values);

  // Makes room for this many arrays of state. Pages cost nothing until they are used.
  void reserve(int arrays);

  // State starts from zero unless keeps_state says otherwise. There must be room for it.
  void update(std::uint32_t slot, const Optimizer& optimizer, const float* gradient);

  // Counts an update that the caller makes itself, to the arrays returned. They have at least that
  // many of state, for which there must be room. State of another rule is lost.
  UpdateArrays count_update(std::uint32_t slot, UpdateRule rule, int arrays);

  // Writes the weights as momentum alone would leave them after `updates` more updates like the
  // last, which used `optimizer`. Returns false, and writes nothing, if they would not move.
  bool extrapolate(std::uint32_t slot, const Optimizer& optimizer, double updates,
                   std::span<float> extrapolated) const;

  // Replaces everything. `arrays` are the weights and then `history.arrays` of state.
  void restore(std::uint32_t slot, const History& history, std::span<const Payload> arrays);

 private:
  void clear_state(std::uint32_t slot);
  History& history_under(std::uint32_t slot, const Optimizer& optimizer);
  UpdateArrays arrays_of(std::uint32_t slot) const;
  std::span<float> piece(std::span<float> array, std::uint32_t slot) const;

  std::string name_;
  bool exported_;
  PagePool* pool_;
  std::vector<std::uint32_t> chunks_;
  std::vector<History> histories_;
  std::span<float> weights_;
  std::vector<std::span<float>> state_;
};

}  // namespace paceline
