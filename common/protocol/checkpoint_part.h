#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <string_view>

#include "common/protocol/packet.h"
#include "common/tensor/update_rule.h"
#include "proto/checkpoint.pb.h"
#include "proto/keys.pb.h"

namespace paceline {

// Parts are small, so that taking one never holds training up for long.
inline constexpr int kChunksPerCheckpointPart = 4;
// Of a named state, in one question.
inline constexpr std::uint64_t kMostStateBytesAsked = std::uint64_t{4} << 20;

// What the parts of a checkpoint count against a member's window.
inline std::uint64_t bytes_in(std::span<const Payload> frames) {
  std::uint64_t bytes = 0;
  for (const Payload& frame : frames) bytes += frame.values.size_bytes();
  return bytes;
}

// Whether it is a part of a key or of a table, rather than word about a checkpoint.
inline bool holds_values(const wire::CheckpointPart& part) {
  return part.has_states() || part.has_table();
}

// The latest step up to `step` of which small shards keep a copy. A copy costs about as much as an
// update, so it is made seldom.
inline constexpr std::uint64_t last_kept_step(std::uint64_t step) {
  constexpr std::uint64_t kPeriod = 32;
  return step < kPeriod ? std::bit_floor(step) : step - step % kPeriod;
}

// Whether a program may give one of its states this name, which becomes part of a file's.
inline bool is_state_name(std::string_view name) {
  return !name.empty() && name.size() <= 100 && std::ranges::all_of(name, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '.' ||
           c == '-' || c == '_';
  });
}

// Whether `states` has the form of weights, with a known rule's state and every chunk's counts.
inline bool holds_weights(const wire::ChunkStates& states) {
  constexpr std::uint32_t kMostArrays = 1 + state_arrays({.rule = UpdateRule::kAdam});
  return !states.residual() && states.arrays() >= 1 && states.arrays() <= kMostArrays &&
         wire::Optimizer::Rule_IsValid(static_cast<int>(states.rule())) &&
         states.updates_size() == states.chunks_size() &&
         states.updates_under_rule_size() == states.chunks_size();
}

}  // namespace paceline
