#include "scheduler/checkpoint/checkpoint_restorer.h"

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

constexpr int kMostUnanswered = 4;

}  // namespace

Parcel& Handout::add_parcel(wire::Role role, int rank, std::uint32_t number) {
  Parcel& parcel = lanes_[{role, rank}].unsent.emplace_back(Parcel{role, rank});
  parcel.part.mutable_states()->set_key(number);
  return parcel;
}

void Handout::add_state(wire::Role role, int rank, std::uint32_t number, const KeyState& key,
                        std::span<const std::uint32_t> chunks) {
  Parcel* parcel = nullptr;
  for (const std::uint32_t chunk : chunks) {
    const UpdateCounts& counts = key.counts[chunk];
    const auto rule = static_cast<std::uint32_t>(counts.rule);
    if (parcel == nullptr || parcel->part.states().chunks_size() == kChunksPerCheckpointPart ||
        parcel->part.states().rule() != rule) {
      parcel = &add_parcel(role, rank, number);
    }
    wire::ChunkStates& states = *parcel->part.mutable_states();
    states.set_arrays(key.arrays.size());
    states.set_rule(rule);
    states.add_chunks(chunk);
    states.add_updates(counts.updates);
    states.add_updates_under_rule(counts.under_rule);
    for (const ChunkedArray& array : key.arrays) parcel->payloads.push_back(array[chunk]);
  }
}

void Handout::add_residual(int worker, std::uint32_t number, const ChunkedArray& residual) {
  Parcel* parcel = nullptr;
  for (std::uint32_t chunk = 0; chunk < residual.size(); ++chunk) {
    if (chunk % kChunksPerCheckpointPart == 0) parcel = &add_parcel(wire::WORKER, worker, number);
    wire::ChunkStates& states = *parcel->part.mutable_states();
    states.set_arrays(1);
    states.set_residual(true);
    states.add_chunks(chunk);
    parcel->payloads.push_back(residual[chunk]);
  }
}

void Handout::applied(wire::Role role, int rank) {
  const auto found = lanes_.find({role, rank});
  if (found == lanes_.end() || found->second.unanswered == 0) {
    fail<StrayMessage>("it was handed no part of a checkpoint");
  }
  if (--found->second.unanswered == 0 && found->second.unsent.empty()) lanes_.erase(found);
}

void Handout::release(std::vector<Parcel>& parcels) {
  for (auto& [member, lane] : lanes_) {
    for (; !lane.unsent.empty() && lane.unanswered < kMostUnanswered; ++lane.unanswered) {
      parcels.push_back(std::move(lane.unsent.front()));
      lane.unsent.pop_front();
    }
  }
}

}  // namespace paceline
