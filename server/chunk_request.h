#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "common/protocol/packet.h"
#include "common/protocol/request_terms.h"

namespace paceline {

// One worker's request for one chunk.
struct ChunkRequest {
  std::shared_ptr<const RequestTerms> terms;
  Payload pushed;           // empty for a pull, or for weight zero
  float* target = nullptr;  // in shared memory; null: reply with a frame
  float damping = 1;        // of a stale gradient
};

struct Combined {
  bool has_gradient = false;  // some push had weight
  bool overflowed = false;    // some push was left out, under Optimizer::skips_overflow
};

// Writes the rescaled, weighted sum or mean of `pushes` to `gradient`, in float32 whatever their
// coding. Adds in the order given, which is rank order, so that the result does not depend on
// arrival order. `spare` is as long as `gradient`, and is overwritten.
//
// Throws Error if the pushes disagree on how to update, or if an optimizer that does not skip
// overflow would get a value that is not finite. Without an optimizer such values pass, as in an
// all-reduce.
Combined combine(std::span<const ChunkRequest* const> pushes, std::string_view key,
                 std::span<float> gradient, std::span<float> spare);

}  // namespace paceline
