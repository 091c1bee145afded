#pragma once

#include <algorithm>
#include <cstdint>

#include "common/base/error.h"

namespace paceline {

// The positions from `begin` up to, but without, `end`.
struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  std::uint64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

// Slice number `index` of `count`. Slices follow one another, cover the batch, and differ in size
// by at most one, the longer ones first. They may be empty.
inline Range slice_of(Range batch, int count, int index) {
  invariant(index >= 0 && index < count && batch.begin <= batch.end, "no such slice of a batch");
  const std::uint64_t share = batch.size() / count;
  const std::uint64_t longer = batch.size() % count;
  const auto start = [&](std::uint64_t i) { return batch.begin + i * share + std::min(i, longer); };
  return {start(index), start(index + 1)};
}

}  // namespace paceline
