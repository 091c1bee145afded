#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/priority_queue.h"
#include "server/chunk_request.h"
#include "server/held_sums.h"
#include "server/staleness.h"

namespace paceline {

// What a server knows of one worker and one chunk.
struct RoundEntry {
  enum class Stage : std::uint8_t {
    kIdle,
    kWaiting,   // for the rest of its round
    kReady,     // for its turn
    kAnswered,  // it has had its turn, but the answer has not left
  };

  ChunkRequest request;       // unless idle
  std::uint64_t pushes = 0;   // since the worker's welcome
  std::uint64_t applied = 0;  // of those
  Lag lag;
  Stage stage = Stage::kIdle;
  bool in_round = false;
};

// A chunk on this server.
struct ChunkId {
  std::uint32_t key = 0;
  std::uint32_t slot = 0;

  bool operator==(const ChunkId&) const = default;
};

// Requests that can be served: a whole sync round, or else one worker's.
struct ChunkTurn {
  ChunkId chunk;
  bool whole_round = false;
  std::uint32_t worker = 0;  // unless it is a whole round
};

// Every request from its arrival until its answer leaves, and the order in which to serve them. It
// does no arithmetic.
class Rounds {
 public:
  // A round that still lacks pushes.
  struct Open {
    std::uint32_t key = 0;
    std::uint64_t number = 0;  // as one of the waiting workers counts its pushes, from 1
  };

  // Makes room for ranks below this.
  void widen(std::uint32_t ranks);
  void add_key(std::uint32_t slots);

  RoundEntry& entry(ChunkId chunk, std::uint32_t rank) { return round(chunk).entries[rank]; }

  // The worker's entry must be idle. A request that is in a round waits for `members` in all.
  // Returns whether it has to.
  bool record(ChunkId chunk, ChunkRequest request, bool in_round, int members);

  // Returns whether it is the first push to the chunk.
  bool note_push(ChunkId chunk) { return !std::exchange(round(chunk).pushed, true); }

  // Forgets all that `rank` has asked and read, also where its round is complete but not served.
  void drop(std::uint32_t rank);

  // Forgets every request, and the pushes that have not been applied.
  void forget_requests();

  // How many of the chunk's turns that may update it are in the log, and not yet applied.
  int& logged(ChunkId chunk) { return round(chunk).logged; }

  HeldSums& held(ChunkId chunk) { return round(chunk).held; }

  // After a change of membership: ends the rounds that have all of `members`.
  void close_complete(int members);

  // The most urgent turn; null if there is none.
  const ChunkTurn* next() { return ready_.empty() ? nullptr : &ready_.top(); }

  // Removes that turn, and appends its entries in rank order. There are none if their workers were
  // dropped.
  void take(std::vector<RoundEntry*>& entries);

  // The entry's answer has left.
  void release(RoundEntry& entry);

  std::optional<Open> find_open() const;
  std::size_t pending() const { return pending_; }

 private:
  struct Round {
    std::vector<RoundEntry> entries;  // by rank
    int waiting = 0;                  // workers, with those that others stand in for
    int logged = 0;
    bool pushed = false;
    HeldSums held;
  };

  Round& round(ChunkId chunk) { return keys_[chunk.key][chunk.slot]; }
  void close(ChunkId chunk);

  std::vector<std::vector<Round>> keys_;  // by key and slot
  std::uint32_t ranks_ = 0;
  PriorityQueue<ChunkTurn> ready_;
  std::size_t pending_ = 0;
};

}  // namespace paceline
