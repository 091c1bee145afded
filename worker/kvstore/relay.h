#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "common/chunk_layout.h"
#include "common/update_kernels.h"

namespace paceline {

// One worker's piece of a key, which it pushes for all the workers of its host. Each chunk is
// summed as it leaves and copied as it arrives, so that a large key delays no urgent one. All
// arrays have the key's size, and most lie in the other workers' memory.
struct Relay {
  std::uint32_t first_chunk = 0;
  std::uint32_t end_chunk = 0;
  std::uint32_t stands_in_for = 0;  // other workers
  std::vector<Term> terms;          // of the pushes that have weight, in order of rank
  std::vector<int> ranks;           // whose they are
  float* sum = nullptr;             // may be one of the terms
  bool must_be_finite = false;
  std::vector<float*> targets;  // besides the transfer's own

  // Those of `chunks`, which ascend, that are in the piece.
  std::span<const std::uint32_t> own_of(std::span<const std::uint32_t> chunks) const;

  // Throws Error if another worker's values must be finite and are not. The server finds our own.
  void gather(Extent extent, std::string_view key, std::uint64_t step) const;
  // From the transfer's target, if it has one.
  void spread(Extent extent, const float* reply) const;
};

}  // namespace paceline
