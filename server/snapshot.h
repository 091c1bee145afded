#pragma once

// A shard's state on its way into a checkpoint, and back.

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "proto/control.pb.h"
#include "server/shard_key.h"

namespace paceline {

// The state of all keys at one moment. It costs nothing to begin: a chunk is copied only when it is
// about to change or to be sent, so at worst it holds one copy of everything.
class ShardSnapshot {
 public:
  // It leaves out the keys that are `transient`.
  ShardSnapshot(std::span<const ShardKey> keys, const std::vector<bool>& transient) {
    renew(keys, transient);
  }

  // What a copy of everything would take.
  static std::uint64_t bytes_of(std::span<const ShardKey> keys, const std::vector<bool>& transient);

  // Stands for the present moment from now on, and uses its memory again. No part has been taken.
  void renew(std::span<const ShardKey> keys, const std::vector<bool>& transient);

  wire::CheckpointContents contents(std::span<const ShardKey> keys) const;

  // Must precede any change to a chunk. Different threads may call it for different chunks.
  void preserve(std::uint32_t key, std::uint32_t slot, const ShardKey& shard_key);

  // The next few chunks. After the last of those comes a part that says so, for each further call.
  Packet<wire::ToScheduler> next_part(std::span<const ShardKey> keys);

  // Of the copies that have been made and not yet taken.
  std::uint64_t bytes_held() const { return bytes_held_; }

 private:
  struct Copy {
    bool made = false;
    ShardKey::History history;
    std::vector<float> arrays;  // one after another, until they are sent
  };

  std::vector<std::vector<Copy>> copies_;  // by key and slot
  std::uint32_t key_ = 0;                  // the next to send
  std::uint32_t slot_ = 0;
  std::atomic<std::uint64_t> bytes_held_ = 0;
};

// Puts chunks of a checkpoint in place. Throws Error, and changes nothing, if they do not fit.
void restore_chunks(const wire::ChunkStates& states, std::span<const Payload> frames,
                    std::span<ShardKey> keys);

// Every chunk's weights, for the model file. The frames borrow them, and keep `owner` alive.
std::vector<Packet<wire::ToScheduler>> final_weights(std::span<const ShardKey> keys,
                                                     const std::shared_ptr<const void>& owner);

}  // namespace paceline
