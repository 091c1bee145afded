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

void require_fit_of_key(std::span<const float> values, const HeldKey& held) {
  require_fit(values, fmt::format("key '{}'", held.name()));
}

// The values that `entry` is to be sent, before any rounding.
std::span<const float> read(const HeldKey& held, std::uint32_t slot, RoundEntry& entry,
                            int async_workers, const ChunkScratch& scratch) {
  const std::span<const float> weights = held.weights(slot);
  const RequestTerms& terms = *entry.request.terms;
  if (terms.array != KeyArray::kValues) return held.read_state(slot, terms.array, scratch.gradient);
  entry.lag.read(held.updates(slot));
  const std::span<float> extrapolated = scratch.gradient.first(weights.size());
  if (compensates(terms, async_workers) &&
      held.extrapolate(slot, spread_momentum(terms.optimizer, async_workers),
                       entry.lag.horizon(async_workers), extrapolated)) {
    return extrapolated;
  }
  return weights;
}

Payload frame_of(std::span<const float> values, DType type, const HeldKey& held) {
  if (type == DType::kFloat32) return copy_payload(values);
  auto words = std::make_shared<std::vector<float>>(coded_words(coding_of(type), values.size()));
  if (!encode(values, type, *words)) require_fit_of_key(values, held);
  return {*words, words};
}

void update(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::size_t count = task.held->weights(task.turn.chunk.slot).size();
  std::vector<const Contribution*> pushes;
  pushes.reserve(task.entries.size());
  for (const RoundEntry* entry : task.entries) pushes.push_back(&entry->request);
  const Combined combined =
      combine(pushes, task.held->name(), scratch.gradient.first(count), scratch.spare.first(count));
  task.overflowed = combined.overflowed;
  if (!combined.has_gradient) return;
  task.held->update(task.turn.chunk.slot,
                    compensates(terms, task.async_workers)
                        ? spread_momentum(terms.optimizer, task.async_workers)
                        : terms.optimizer,
                    scratch.gradient.data());
}

// All entries of a task get the same values, so those are rounded and coded once.
void answer(ChunkTask& task, const ChunkScratch& scratch) {
  const HeldKey& held = *task.held;
  const std::uint32_t slot = task.turn.chunk.slot;
  const DType type = task.terms().reply_type;
  std::span<const float> shared;
  for (RoundEntry* entry : task.entries) {
    Contribution& request = entry->request;
    const RequestTerms& terms = *request.terms;
    if (terms.shared_source) {
      task.bytes_shared += request.pushed.values.size() * size_of(terms.source_type);
    }
    request.pushed = {};
    if (request.target != nullptr) {
      if (shared.empty()) {
        shared = read(held, slot, *entry, task.async_workers, scratch);
        if (type != DType::kFloat32) {
          const std::span<float> rounded = scratch.spare.first(shared.size());
          if (!round_to(shared, type, rounded)) require_fit_of_key(shared, held);
          shared = rounded;
        }
      }
      store_chunk(shared, terms.target_type, request.target);
      task.bytes_shared += shared.size() * size_of(terms.target_type);
    } else if (terms.pulls && task.turn.whole_round && type != DType::kFloat32 &&
               !task.coded_reply.owner) {
      task.coded_reply = frame_of(held.weights(slot), type, held);
    }
  }
}

}  // namespace

void run_task(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  if (terms.initialises && terms.array != KeyArray::kValues) {
    task.held->write_state(task.turn.chunk.slot, terms.array, terms.optimizer.rule,
                           task.entries.front()->request.pushed.values);
  } else if (terms.initialises) {
    task.held->assign(task.turn.chunk.slot, task.entries.front()->request.pushed.values,
                      terms.step);
  } else if (terms.pushes) {
    update(task, scratch);
  }
  answer(task, scratch);
}

Payload read_frame(const HeldKey& held, std::uint32_t slot, RoundEntry& entry, int async_workers,
                   const ChunkScratch& scratch) {
  return frame_of(read(held, slot, entry, async_workers, scratch), entry.request.terms->reply_type,
                  held);
}

}  // namespace paceline
