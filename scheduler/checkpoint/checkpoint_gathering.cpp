#include "scheduler/checkpoint/checkpoint_gathering.h"

#include <utility>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {

CheckpointGathering::CheckpointGathering(Checkpoint blank, const ChunkLayout& layout)
    : checkpoint_(std::move(blank)), layout_(&layout) {
  for (std::uint32_t number = 0; number < checkpoint_.keys.size(); ++number) {
    checkpoint_.keys[number].counts.resize(layout.chunks(number));
    checkpoint_.keys[number].arrays.emplace_back(layout.chunks(number));
  }
}

void CheckpointGathering::add(wire::Role role, int rank, const wire::CheckpointPart& part,
                              const std::vector<Payload>& payloads) {
  if (role == wire::WORKER) began_.insert(rank);
  if (part.has_states()) add_states(role, rank, part.states(), payloads);
  if (!part.last()) return;
  if (role == wire::WORKER) return finish(rank, part);
  servers_.insert(rank);
}

void CheckpointGathering::finish(int worker, const wire::CheckpointPart& part) {
  if (has_step() && part.step() != checkpoint_.step) {
    fail(
        "workers disagree: worker {} takes a checkpoint after {} steps, and worker {} the same one "
        "after {}.",
        *finished_.begin(), checkpoint_.step, worker, part.step());
  }
  checkpoint_.step = part.step();
  if (*finished_.insert(worker).first == *finished_.begin()) {
    checkpoint_.program_state = part.program_state();
  }
}

void CheckpointGathering::add_states(wire::Role role, int rank, const wire::ChunkStates& states,
                                     const std::vector<Payload>& payloads) {
  const int chunks = states.chunks_size();
  const std::size_t arrays = states.arrays();
  const bool well_formed =
      states.key() < checkpoint_.keys.size() && payloads.size() == arrays * chunks &&
      (states.residual() ? arrays == 1 && role == wire::WORKER : holds_weights(states));
  const char* sender = role == wire::WORKER ? "worker" : "server";
  if (!well_formed) fail("{} {} sent a malformed part of a checkpoint", sender, rank);
  KeyState& key = checkpoint_.keys[states.key()];
  const ChunkedArray::size_type length = key.counts.size();
  for (std::size_t frame = 0; frame < payloads.size(); ++frame) {
    const std::uint32_t chunk = states.chunks(static_cast<int>(frame / arrays));
    if (chunk >= length ||
        payloads[frame].values.size() != layout_->extent(states.key(), chunk).count) {
      fail("{} {} sent a chunk that does not fit key '{}'", sender, rank, key.name);
    }
  }

  if (states.residual()) {
    ChunkedArray& residual = key.residuals.try_emplace(rank, length).first->second;
    for (int i = 0; i < chunks; ++i) residual[states.chunks(i)] = payloads[i];
    return;
  }
  if (role == wire::SERVER && resident_.contains(states.key())) return;
  if (role == wire::WORKER && resident_.insert(states.key()).second) key.arrays.clear();
  while (key.arrays.size() < arrays) key.arrays.emplace_back(length);
  for (int i = 0; i < chunks; ++i) {
    key.counts[states.chunks(i)] = {static_cast<UpdateRule>(states.rule()), states.updates(i),
                                    states.updates_under_rule(i)};
    for (std::size_t array = 0; array < arrays; ++array) {
      key.arrays[array][states.chunks(i)] = payloads[i * arrays + array];
    }
  }
}

Checkpoint CheckpointGathering::take() {
  for (const KeyState& key : checkpoint_.keys) {
    for (const Payload& chunk : key.arrays.front()) {
      if (chunk.values.empty()) fail("a checkpoint came without all of key '{}'", key.name);
    }
  }
  return std::move(checkpoint_);
}

}  // namespace paceline
