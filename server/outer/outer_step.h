#pragma once

// The arithmetic of a round of local steps. Every copy of a shard does it, from the same record.
//
// With g the mean difference, f the fraction of a period that it covers, and e the residual:
//
//   m = (1 - f * (1 - momentum)) * m + g
//   u = rate * (g + f * momentum * m) + e
//   c = u as the wire type carries it;  e = u - c;  w -= c
//
// At f = 1 that is Nesterov's step. A shorter round, as before a validation, gets that share of the
// momentum. Workers subtract the same c, so the weights are exactly theirs.

#include <cstdint>
#include <span>

#include "server/log_entry.h"
#include "server/shard_key.h"

namespace paceline {

// Throws Error for a rule that makes no sense.
void check_outer_rule(const wire::OuterRule& rule);
// The same for a record's frames, whose chunk has `elements`.
void check_outer_change(const LogEntry& entry, std::uint64_t elements);

// How many arrays of state the rule needs room for.
int outer_state_arrays(const wire::OuterRule& rule);

// Of a record that has frames. Both arrays are as long as the chunk. Returns whether it is finite.
bool outer_mean(const LogEntry& entry, std::span<float> mean, std::span<float> spare);

// Returns c, unless the workers need the whole values. The scratch arrays are at least as long as
// the chunk. Throws Error, and leaves the weights as they are, if they would not be finite.
Payload apply_outer_change(const LogEntry& entry, ShardKey& key, std::span<float> scratch,
                           std::span<float> spare);

}  // namespace paceline
