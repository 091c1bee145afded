#pragma once

// The arithmetic of one turn. Tasks for different chunks may run at once.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "server/log_entry.h"
#include "server/rounds.h"
#include "server/shard_key.h"

namespace paceline {

// One thread's working space: two arrays as long as a whole chunk.
struct ChunkScratch {
  std::span<float> gradient;
  std::span<float> spare;
};

struct ChunkTask {
  // With backups, a turn that changes its chunk takes two tasks, and the log lies between them.
  enum class Part : std::uint8_t {
    kWhole,
    kDecide,  // sums the pushes into `change`, and touches neither the chunk nor any target
    kApply,   // takes `change` from the log
  };

  ChunkTurn turn;
  ShardKey* shard_key = nullptr;
  std::span<RoundEntry* const> entries;  // at least one, except to apply
  Part part = Part::kWhole;
  std::unique_ptr<LogEntry> change;
  int async_workers = 0;     // zero in sync mode
  HeldSums* held = nullptr;  // the chunk's

  // Results.
  std::optional<double> squares;   // of the sum that is held
  Payload coded_reply;             // a round's 16-bit frame, if some worker needs one
  std::uint64_t bytes_shared = 0;  // read and written

  const RequestTerms& terms() const { return *entries.front()->request.terms; }
  bool is_outer() const { return part == Part::kApply && change->header.change().has_outer(); }
  Phase phase() const {
    return part == Part::kApply ? static_cast<Phase>(change->header.change().phase())
                                : terms().phase;
  }
  std::uint32_t holder() const {
    return part == Part::kApply ? change->header.change().holder()
                                : HeldSums::holder(async_workers > 0, terms().worker);
  }
  // Whether backups must hear of the turn.
  bool writes() const { return terms().pushes || terms().initialises; }
  // Its weights or their state, which is what a checkpoint holds.
  bool changes_chunk() const {
    if (part == Part::kDecide || phase() == Phase::kHold || phase() == Phase::kDiscard)
      return false;
    return part == Part::kWhole ? writes() : phase() == Phase::kApply || !change->payloads.empty();
  }
};

// Updates the chunk, and writes it to every target in shared memory. The key has room for the
// optimizer's state. Throws Error if the pushes disagree on how to update, or if their sum is
// not finite and no step can be skipped for it.
void run_task(ChunkTask& task, const ChunkScratch& scratch);

// The frame for a request outside any round: a copy of the chunk as it is now.
Payload read_frame(const ShardKey& key, std::uint32_t slot, RoundEntry& entry, int async_workers,
                   const ChunkScratch& scratch);

}  // namespace paceline
