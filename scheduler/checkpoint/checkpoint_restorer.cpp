#include "scheduler/checkpoint/checkpoint_restorer.h"

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

constexpr int kMostUnanswered = 4;

}  // namespace

CheckpointOrder& CheckpointRestorer::add_order(wire::Role role, int rank, std::uint32_t number) {
  CheckpointOrder& order = lanes_[{role, rank}].unsent.emplace_back(CheckpointOrder{role, rank});
  order.part.mutable_states()->set_key(number);
  return order;
}

void CheckpointRestorer::add_state(wire::Role role, int rank, std::uint32_t number,
                                   const KeyState& key, std::span<const std::uint32_t> chunks) {
  CheckpointOrder* order = nullptr;
  for (const std::uint32_t chunk : chunks) {
    const UpdateCounts& counts = key.counts[chunk];
    const auto rule = static_cast<std::uint32_t>(counts.rule);
    if (order == nullptr || order->part.states().chunks_size() == kChunksPerCheckpointPart ||
        order->part.states().rule() != rule) {
      order = &add_order(role, rank, number);
    }
    wire::ChunkStates& states = *order->part.mutable_states();
    states.set_arrays(key.arrays.size());
    states.set_rule(rule);
    states.add_chunks(chunk);
    states.add_updates(counts.updates);
    states.add_updates_under_rule(counts.under_rule);
    for (const ChunkedArray& array : key.arrays) order->payloads.push_back(array[chunk]);
  }
}

void CheckpointRestorer::add_residual(int worker, std::uint32_t number,
                                      const ChunkedArray& residual) {
  CheckpointOrder* order = nullptr;
  for (std::uint32_t chunk = 0; chunk < residual.size(); ++chunk) {
    if (chunk % kChunksPerCheckpointPart == 0) order = &add_order(wire::WORKER, worker, number);
    wire::ChunkStates& states = *order->part.mutable_states();
    states.set_arrays(1);
    states.set_residual(true);
    states.add_chunks(chunk);
    order->payloads.push_back(residual[chunk]);
  }
}

void CheckpointRestorer::applied(wire::Role role, int rank) {
  const auto found = lanes_.find({role, rank});
  if (found == lanes_.end() || found->second.unanswered == 0) {
    fail<StrayMessage>("it was handed no part of a checkpoint");
  }
  if (--found->second.unanswered == 0 && found->second.unsent.empty()) lanes_.erase(found);
}

void CheckpointRestorer::release(std::vector<CheckpointOrder>& orders) {
  for (auto& [member, lane] : lanes_) {
    for (; !lane.unsent.empty() && lane.unanswered < kMostUnanswered; ++lane.unanswered) {
      orders.push_back(std::move(lane.unsent.front()));
      lane.unsent.pop_front();
    }
  }
}

}  // namespace paceline
