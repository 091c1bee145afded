#pragma once

#include <cstdint>

#include "common/tensor/update_rule.h"
#include "proto/checkpoint.pb.h"
#include "proto/keys.pb.h"

namespace paceline {

// Parts are small, so that taking one never holds training up for long.
inline constexpr int kChunksPerCheckpointPart = 4;

// Whether `states` has the form of weights, with a known rule's state and every chunk's counts.
inline bool holds_weights(const wire::ChunkStates& states) {
  constexpr std::uint32_t kMostArrays = 1 + state_arrays({.rule = UpdateRule::kAdam});
  return !states.residual() && states.arrays() >= 1 && states.arrays() <= kMostArrays &&
         wire::Optimizer::Rule_IsValid(static_cast<int>(states.rule())) &&
         states.updates_size() == states.chunks_size() &&
         states.updates_under_rule_size() == states.chunks_size();
}

}  // namespace paceline
