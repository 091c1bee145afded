#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

// One worker's piece of a slice, which it pushes for all the workers of its host. Each chunk is
// summed as it leaves and copied as it arrives, so that a large key delays no urgent one. All
// arrays have the key's size, and most lie in the other workers' memory.
struct Relay {
  struct Source {
    const float* values = nullptr;
    DType type = DType::kFloat32;
    float factor = 1;
    int rank = 0;
  };

  std::uint32_t first_chunk = 0;
  std::uint32_t end_chunk = 0;
  std::uint32_t stands_in_for = 0;  // other workers
  std::vector<Source> sources;      // of the pushes that have weight, in order of rank
  float* sum = nullptr;             // may be one of the sources
  bool must_be_finite = false;
  // The last may be the transfer's own target, whose float32 reply is then rounded where it lies.
  std::vector<HostArray<float>> targets;

  // Throws Error if another worker's values must be finite and are not. The server finds our own.
  void gather(Extent extent, std::string_view key, std::uint64_t step) const;
  // From the transfer's target, if it has one.
  void spread(Extent extent, const float* reply) const;
};

}  // namespace paceline
