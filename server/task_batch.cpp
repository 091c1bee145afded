#include "server/task_batch.h"

#include <algorithm>

#include "common/protocol/wire_conversion.h"
#include "server/outer/outer_step.h"

namespace paceline {

TaskBatch::TaskBatch(int threads, PagePool& pool) : team_(threads) {
  for (int thread = 0; thread < team_.size(); ++thread) {
    scratch_.push_back(
        {pool.allocate_floats(kChunkElements), pool.allocate_floats(kChunkElements)});
  }
}

void TaskBatch::clear() {
  tasks_.clear();
  entries_.clear();
  elements_ = 0;
}

bool TaskBatch::has_room(ChunkId chunk, std::uint64_t elements) const {
  const std::size_t most_tasks = team_.size() == 1 ? 1 : 32 * scratch_.size();
  const auto same_chunk = [&](const ChunkTask& task) { return task.turn.chunk == chunk; };
  return elements_ < elements && tasks_.size() < most_tasks &&
         std::ranges::none_of(tasks_, same_chunk);
}

ChunkTask& TaskBatch::add(const ChunkTurn& turn, ShardKey& key, std::size_t entries) {
  elements_ += key.weights(turn.chunk.slot).size() * std::max<std::size_t>(entries, 1);
  return tasks_.emplace_back(
      ChunkTask{.turn = turn, .shard_key = &key, .entries = std::span(entries_).last(entries)});
}

std::uint64_t TaskBatch::gather(Rounds& rounds, std::span<ShardKey> keys, std::uint64_t elements) {
  clear();
  while (rounds.next() != nullptr && has_room(rounds.next()->chunk, elements)) {
    const ChunkTurn turn = *rounds.next();
    const std::size_t before = entries_.size();
    rounds.take(entries_);
    if (entries_.size() == before) continue;
    ShardKey& key = keys[turn.chunk.key];
    ChunkTask& task = add(turn, key, entries_.size() - before);
    task.held = &rounds.held(turn.chunk);
    const RequestTerms& terms = task.terms();
    if (terms.pushes) key.reserve(state_arrays(terms.optimizer));
    if (terms.initialises && terms.array != KeyArray::kValues) key.reserve(2);
  }
  return finish_gathering();
}

std::uint64_t TaskBatch::gather(ReplicationLog& log, Rounds& rounds, WorkerTable& workers,
                                std::span<ShardKey> keys, std::uint64_t elements) {
  clear();
  for (const LogEntry* next = nullptr; (next = log.next_committed()) != nullptr;) {
    if (!next->header.has_change()) break;
    const ChunkId chunk = check_change(*next, keys);
    if (!has_room(chunk, elements)) break;
    auto entry = std::make_unique<LogEntry>(log.take());
    const wire::ChunkChange& change = entry->header.change();
    ShardKey& key = keys[chunk.key];
    if (!change.initialises()) key.reserve(state_arrays(from_wire(change.optimizer())));
    if (change.array() != wire::Request::VALUES) key.reserve(2);
    const std::size_t before = entries_.size();
    adopt_counts(change.counts(), entry->header.generation(), chunk, rounds, workers, entries_);
    if (change.has_outer()) {
      key.reserve(outer_state_arrays(change.outer().rule()));
      entries_.resize(before);  // any that it found are pulls, which have had their turn
    }
    const std::size_t waiting = entries_.size() - before;
    ChunkTask& task = add({chunk, waiting > 0 && entries_.back()->in_round}, key, waiting);
    task.part = ChunkTask::Part::kApply;
    task.change = std::move(entry);
    task.held = &rounds.held(chunk);
  }
  return finish_gathering();
}

std::uint64_t TaskBatch::finish_gathering() {
  // The entries may have moved as they grew.
  std::span<RoundEntry* const> rest = entries_;
  for (ChunkTask& task : tasks_) {
    task.entries = rest.first(task.entries.size());
    rest = rest.subspan(task.entries.size());
  }
  return elements_;
}

void TaskBatch::run(Snapshots& snapshots, std::span<const ShardKey> keys) {
  for (const ChunkTask& task : tasks_) {
    if (task.changes_chunk()) snapshots.note_change(task.turn.chunk.key, keys);
  }
  team_.run(tasks_.size(), elements_ * sizeof(float), [&](std::size_t number, int thread) {
    ChunkTask& task = tasks_[number];
    if (task.changes_chunk()) {
      snapshots.preserve(task.turn.chunk.key, task.turn.chunk.slot, *task.shard_key);
    }
    run_task(task, scratch_[thread]);
  });
}

void TaskBatch::read(std::span<const Read> reads, std::span<const ShardKey> keys, int async_workers,
                     std::span<Payload> frames) {
  std::size_t bytes = 0;
  for (const Read& each : reads)
    bytes += keys[each.chunk.key].weights(each.chunk.slot).size_bytes();
  team_.run(reads.size(), bytes, [&](std::size_t number, int thread) {
    const auto& [chunk, entry, frame] = reads[number];
    frames[frame] =
        read_frame(keys[chunk.key], chunk.slot, *entry, async_workers, scratch_[thread]);
  });
}

}  // namespace paceline
