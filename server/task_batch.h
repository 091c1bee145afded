#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/page_pool.h"
#include "common/base/thread_team.h"
#include "server/chunk_task.h"
#include "server/replication_log.h"
#include "server/snapshots.h"

namespace paceline {

// Takes the most urgent turns, each for another chunk, and does their arithmetic on several
// threads.
class TaskBatch {
 public:
  // `pool` must outlive the batch.
  TaskBatch(int threads, PagePool& pool);

  // Replaces the tasks with new ones for about `elements`, and returns how many those cover. At
  // least one turn is taken, if there is any.
  std::uint64_t gather(Rounds& rounds, std::span<ShardKey> keys, std::uint64_t elements);
  // The same from the changes that the log has committed, up to a record of another kind.
  std::uint64_t gather(ReplicationLog& log, Rounds& rounds, WorkerTable& workers,
                       std::span<ShardKey> keys, std::uint64_t elements);

  ThreadTeam& team() { return team_; }
  std::span<ChunkTask> tasks() { return tasks_; }

  // If tasks fail, it throws the error of the most urgent.
  void run(Snapshots& snapshots, std::span<const ShardKey> keys);

  // A frame for a request outside any round.
  struct Read {
    ChunkId chunk;
    RoundEntry* entry = nullptr;
    std::size_t frame = 0;  // its place among `frames`
  };
  void read(std::span<const Read> reads, std::span<const ShardKey> keys, int async_workers,
            std::span<Payload> frames);

 private:
  void clear();
  bool has_room(ChunkId chunk, std::uint64_t elements) const;
  // Its entries are the last `entries` that were appended.
  ChunkTask& add(const ChunkTurn& turn, ShardKey& key, std::size_t entries);
  std::uint64_t finish_gathering();

  std::vector<ChunkTask> tasks_;
  std::vector<RoundEntry*> entries_;  // of all tasks
  std::uint64_t elements_ = 0;
  std::vector<ChunkScratch> scratch_;  // by thread
  ThreadTeam team_;
};

}  // namespace paceline
