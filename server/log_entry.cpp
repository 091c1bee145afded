#include "server/log_entry.h"

#include "common/base/error.h"
#include "server/outer/outer_step.h"
#include "server/snapshot.h"

namespace paceline {

ChunkId check_change(const LogEntry& entry, std::span<const ShardKey> keys) {
  const wire::ChunkChange& change = entry.header.change();
  const ChunkId chunk = chunk_of(change);
  const bool known = chunk.key < keys.size() && chunk.slot < keys[chunk.key].slots();
  if (known && change.has_outer()) {
    check_outer_change(entry, keys[chunk.key].weights(chunk.slot).size());
  } else if (!known || !wire::Request::Array_IsValid(change.array()) ||
             !wire::Request::Phase_IsValid(change.phase()) || entry.payloads.size() > 1 ||
             (!entry.payloads.empty() &&
              entry.payloads.front().values.size() != keys[chunk.key].weights(chunk.slot).size())) {
    fail("a primary sent a change that does not fit its shard");
  }
  return chunk;
}

void add_count(wire::PushCounts& counts, std::uint32_t rank, std::uint64_t pushes) {
  counts.add_workers(rank);
  counts.add_pushes(pushes);
}

void adopt_counts(const wire::PushCounts& counts, std::uint64_t generation, ChunkId chunk,
                  Rounds& rounds, WorkerTable& workers, std::vector<RoundEntry*>& waiting) {
  const int size = counts.workers_size();
  if (counts.pushes_size() != size) fail("a primary sent malformed counts");
  for (int i = 0; i < size; ++i) {
    if (!workers.was_there(counts.workers(i), generation)) continue;
    RoundEntry& entry = rounds.entry(chunk, counts.workers(i));
    entry.applied = counts.pushes(i);
    if (entry.stage == RoundEntry::Stage::kAnswered) waiting.push_back(&entry);
  }
}

LogEntry copy_chunk(ChunkId chunk, const ShardKey& key, Rounds& rounds, std::uint32_t ranks) {
  LogEntry entry;
  const ShardKey::History& history = key.history(chunk.slot);
  wire::ChunkStates& states = *entry.header.mutable_copy()->mutable_states();
  states.set_key(chunk.key);
  states.add_chunks(key.chunk(chunk.slot));
  states.set_arrays(1 + history.arrays);
  states.set_rule(static_cast<std::uint32_t>(history.rule));
  states.add_updates(history.updates);
  states.add_updates_under_rule(history.under_rule);
  entry.payloads.push_back(copy_payload(key.weights(chunk.slot)));
  for (int array = 0; array < history.arrays; ++array) {
    entry.payloads.push_back(copy_payload(key.state(chunk.slot, array)));
  }
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    const RoundEntry& mine = rounds.entry(chunk, rank);
    if (mine.applied == 0) continue;
    add_count(*entry.header.mutable_copy()->mutable_counts(), rank, mine.applied);
  }
  for (const auto& [holder, sum] : rounds.held(chunk).by_holder()) {
    entry.header.mutable_copy()->add_holders(holder);
    entry.payloads.push_back(sum);
  }
  return entry;
}

void adopt_copy(const LogEntry& entry, std::span<ShardKey> keys, Rounds& rounds,
                WorkerTable& workers) {
  const wire::ChunkCopy& copy = entry.header.copy();
  const std::span<const Payload> frames = entry.payloads;
  const std::size_t held = copy.holders_size();
  if (copy.states().chunks_size() != 1 || held > frames.size()) {
    fail("a primary sent a malformed copy of a chunk");
  }
  restore_chunks(copy.states(), frames.first(frames.size() - held), keys);
  const std::uint32_t key = copy.states().key();
  const ChunkId chunk{key, keys[key].slot_of(copy.states().chunks(0))};
  std::vector<RoundEntry*> none;
  adopt_counts(copy.counts(), entry.header.generation(), chunk, rounds, workers, none);
  for (int i = 0; i < copy.holders_size(); ++i) {
    const Payload& sum = frames.last(held)[i];
    if (sum.values.size() != keys[key].weights(chunk.slot).size()) {
      fail("a primary sent a held sum that does not fit its chunk");
    }
    rounds.held(chunk).put(copy.holders(i), sum);
  }
}

}  // namespace paceline
