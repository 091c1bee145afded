#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/exchange.pb.h"
#include "server/rounds.h"
#include "server/shard_key.h"

namespace paceline {

// What a shard tells workers that take local steps: how to bring a chunk up to date, and which
// turns others have taken. An answer is made as it leaves, so it is as fresh as it can be.
class OuterReplies {
 public:
  // The copy of a chunk that a worker has.
  struct Copy {
    ChunkId chunk;
    std::optional<std::uint64_t> version;
    std::optional<std::uint64_t> checksum;  // only in a fetch
  };

  // It keeps up to so many of each chunk's last changes.
  explicit OuterReplies(std::size_t most_changes) : most_changes_(most_changes) {}

  // The chunk has had an update, which `change` carries unless it is empty.
  void note_update(ChunkId chunk, const ShardKey& key, Payload change);
  void note_turn(std::uint32_t rank, const wire::OuterTurn& turn);
  void answer(std::uint32_t rank, const Copy& copy);

  // At least one answer, and then as many as fit `most_words`. Fetches come last, so that a joiner
  // holds up no round.
  std::optional<Packet<wire::ToWorker>> next(std::uint32_t rank, std::span<const ShardKey> keys,
                                             std::uint64_t most_words);

  void drop(std::uint32_t rank) { workers_.erase(rank); }
  void forget_requests() { workers_.clear(); }
  std::size_t pending() const;

 private:
  struct Changes {
    std::uint64_t version = 0;  // that the last leads to
    std::vector<Payload> frames;
  };
  struct Worker {
    std::deque<Copy> rounds;
    std::deque<Copy> fetches;
    std::map<std::uint32_t, std::uint64_t> turns;  // that it knows of, by schedule
  };

  // The frames that bring the copy up to date. None: it needs the whole values.
  std::optional<std::span<const Payload>> changes_for(const Copy& copy, std::uint64_t version,
                                                      std::uint64_t checksum) const;

  std::size_t most_changes_;
  std::map<std::pair<std::uint32_t, std::uint32_t>, Changes> changes_;  // by key and slot
  std::map<std::uint32_t, std::uint64_t> turns_;                        // the latest, by schedule
  std::map<std::uint32_t, Worker> workers_;                             // by rank
};

}  // namespace paceline
