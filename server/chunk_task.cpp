#include "server/chunk_task.h"

#include <memory>
#include <vector>

#include "common/base/error.h"
#include "common/tensor/stored_chunk.h"

namespace paceline {
namespace {

bool compensates(const RequestTerms& terms, int async_workers) {
  return terms.pushes && terms.optimizer.compensates_staleness && async_workers > 1;
}

void require_fit_of_key(std::span<const float> values, const ShardKey& shard_key) {
  require_fit(values, fmt::format("key '{}'", shard_key.name()));
}

// The values that `entry` is to be sent, before any rounding.
std::span<const float> read(const ShardKey& shard_key, std::uint32_t slot, RoundEntry& entry,
                            int async_workers, const ChunkScratch& scratch) {
  const std::span<const float> weights = shard_key.weights(slot);
  const RequestTerms& terms = *entry.request.terms;
  if (terms.array != KeyArray::kValues)
    return shard_key.read_state(slot, terms.array, scratch.gradient);
  entry.lag.read(shard_key.updates(slot));
  const std::span<float> extrapolated = scratch.gradient.first(weights.size());
  if (compensates(terms, async_workers) &&
      shard_key.extrapolate(slot, spread_momentum(terms.optimizer, async_workers),
                            entry.lag.horizon(async_workers), extrapolated)) {
    return extrapolated;
  }
  return weights;
}

Payload frame_of(std::span<const float> values, DType type, const ShardKey& shard_key) {
  if (type == DType::kFloat32) return copy_payload(values);
  auto words = std::make_shared<std::vector<float>>(coded_words(coding_of(type), values.size()));
  if (!encode(values, type, *words)) require_fit_of_key(values, shard_key);
  return {*words, words};
}

void update(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::size_t count = task.shard_key->weights(task.turn.chunk.slot).size();
  std::vector<const ChunkRequest*> pushes;
  pushes.reserve(task.entries.size());
  for (const RoundEntry* entry : task.entries) pushes.push_back(&entry->request);
  const Combined combined = combine(pushes, task.shard_key->name(), scratch.gradient.first(count),
                                    scratch.spare.first(count));
  task.overflowed = combined.overflowed;
  if (!combined.has_gradient) return;
  task.shard_key->update(task.turn.chunk.slot,
                         compensates(terms, task.async_workers)
                             ? spread_momentum(terms.optimizer, task.async_workers)
                             : terms.optimizer,
                         scratch.gradient.data());
}

// All entries of a task get the same values, so those are rounded and coded once.
void answer(ChunkTask& task, const ChunkScratch& scratch) {
  const ShardKey& shard_key = *task.shard_key;
  const std::uint32_t slot = task.turn.chunk.slot;
  const DType type = task.terms().reply_type;
  std::span<const float> shared;
  for (RoundEntry* entry : task.entries) {
    ChunkRequest& request = entry->request;
    const RequestTerms& terms = *request.terms;
    if (terms.shared_source) {
      task.bytes_shared += request.pushed.values.size() * size_of(terms.source_type);
    }
    request.pushed = {};
    if (request.target != nullptr) {
      if (shared.empty()) {
        shared = read(shard_key, slot, *entry, task.async_workers, scratch);
        if (type != DType::kFloat32) {
          const std::span<float> rounded = scratch.spare.first(shared.size());
          if (!round_to(shared, type, rounded)) require_fit_of_key(shared, shard_key);
          shared = rounded;
        }
      }
      store_chunk(shared, terms.target_type, request.target);
      task.bytes_shared += shared.size() * size_of(terms.target_type);
    } else if (terms.pulls && task.turn.whole_round && type != DType::kFloat32 &&
               !task.coded_reply.owner) {
      task.coded_reply = frame_of(shard_key.weights(slot), type, shard_key);
    }
  }
}

}  // namespace

void run_task(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  if (terms.initialises && terms.array != KeyArray::kValues) {
    task.shard_key->write_state(task.turn.chunk.slot, terms.array, terms.optimizer.rule,
                                task.entries.front()->request.pushed.values);
  } else if (terms.initialises) {
    task.shard_key->assign(task.turn.chunk.slot, task.entries.front()->request.pushed.values,
                           terms.step);
  } else if (terms.pushes) {
    update(task, scratch);
  }
  answer(task, scratch);
}

Payload read_frame(const ShardKey& shard_key, std::uint32_t slot, RoundEntry& entry,
                   int async_workers, const ChunkScratch& scratch) {
  return frame_of(read(shard_key, slot, entry, async_workers, scratch),
                  entry.request.terms->reply_type, shard_key);
}

}  // namespace paceline
