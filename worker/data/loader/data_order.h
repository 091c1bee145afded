#pragma once

// Each epoch has one permutation of the whole data set. A step takes the next global batch of
// positions in it, and each worker takes its slice of those.

#include <array>
#include <cstdint>

namespace paceline {

// The positions from `begin` up to, but without, `end`.
struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Slice number `part` of `parts`. Slices follow one another, cover the batch, and differ in size
// by at most one, the longer ones first. They may be empty.
Range slice_of(Range batch, int parts, int part);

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
