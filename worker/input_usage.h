#pragma once

#include <cstdint>
#include <optional>

#include "common/base/clock.h"

namespace paceline {

// What a few of the data set's own images cost in other forms.
struct InputTrial {
  int side = 0;                    // the shorter side of those forms
  double packed_cost = 0;          // processor seconds to load one packed image
  double cached_cost = 0;          // processor seconds to load one cached image
  std::uint64_t cached_bytes = 0;  // of one image in the cache
  std::uint64_t free_bytes = 0;    // of the host's memory
};

// What a loader has done since it was last asked.
struct InputUsage {
  std::uint64_t samples = 0;
  std::uint64_t bytes = 0;  // read
  Seconds active{};         // with any thread at work
  Seconds occupied{};       // at work, summed over the threads
  Seconds blocked{};        // the part of that spent waiting for reads
  Seconds working{};        // and the part spent on a processor

  // These describe the loader.
  int cores = 0;
  int threads = 0;  // the most that it may start
  std::uint64_t data_samples = 0;
  bool raw = false;               // the images need no decoding
  std::uint64_t cache_bytes = 0;  // that it may fill
  std::optional<InputTrial> trial;
};

}  // namespace paceline
