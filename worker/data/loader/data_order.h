#pragma once

// Each epoch has one permutation of the whole data set. A step takes the next global batch of
// positions in it, and each worker takes its slice of those.

#include <array>
#include <cstdint>

namespace paceline {

// The permutation of one epoch. It is computed position by position, so it takes no memory and
// no time to start, whatever the size.
class EpochPermutation {
 public:
  EpochPermutation(std::uint64_t size, std::uint64_t seed, std::uint64_t epoch);

  // The sample at `position`, which is below the size.
  std::uint64_t operator[](std::uint64_t position) const;

 private:
  std::uint64_t size_;
  int half_bits_;
  std::array<std::uint64_t, 8> round_keys_{};
};

// The seed of every draw that concerns one sample in one epoch.
std::uint64_t sample_seed(std::uint64_t seed, std::uint64_t epoch, std::uint64_t sample);

}  // namespace paceline
