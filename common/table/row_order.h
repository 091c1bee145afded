#pragma once

// Where the rows of a table lie. Each id has a place of its own, which is a hash of it, and rows
// always travel in order of place. So a shard's rows, and a partition's, are one run of any list,
// and lists are summed by merging them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/random.h"

namespace paceline {

// Rows are held, evicted and copied by partition. Their number is fixed, so that none of that
// depends on the number of servers. Checkpoints rely on it, and on `place_of`.
inline constexpr int kPartitionBits = 10;
inline constexpr std::uint32_t kPartitions = std::uint32_t{1} << kPartitionBits;

constexpr std::uint64_t place_of(std::uint64_t id) { return scramble(id + kRandomStride); }

constexpr std::uint32_t partition_at(std::uint64_t place) {
  return static_cast<std::uint32_t>(place >> (64 - kPartitionBits));
}

constexpr std::uint32_t partition_of(std::uint64_t id) { return partition_at(place_of(id)); }

constexpr std::uint64_t first_place_of(std::uint32_t partition) {
  return std::uint64_t{partition} << (64 - kPartitionBits);
}

struct PartitionRange {
  std::uint32_t first = 0;
  std::uint32_t end = kPartitions;

  constexpr bool contains(std::uint32_t partition) const {
    return first <= partition && partition < end;
  }
};

constexpr int shard_of_partition(std::uint32_t partition, int shards) {
  return static_cast<int>(std::uint64_t{partition} * shards / kPartitions);
}

constexpr PartitionRange partitions_of(int shard, int shards) {
  const auto first = [shards](std::uint64_t number) {
    return static_cast<std::uint32_t>((number * kPartitions + shards - 1) / shards);
  };
  return {first(shard), first(shard + 1)};
}

// Whether each id comes once, and in order of place.
inline bool is_in_row_order(std::span<const std::uint64_t> ids) {
  return std::ranges::adjacent_find(ids, std::ranges::greater_equal(), place_of) == ids.end();
}

// The indices of `ids`, which are distinct and fewer than 2^32, in order of place.
std::vector<std::uint32_t> row_order_of(std::span<const std::uint64_t> ids);

struct RowRun {
  std::size_t first = 0;
  std::size_t count = 0;
};

// Those of `ids`, which are in order, that lie in the partitions.
inline RowRun run_of(std::span<const std::uint64_t> ids, PartitionRange partitions) {
  const auto before = [&](std::uint32_t partition) {
    return static_cast<std::size_t>(std::ranges::lower_bound(ids, partition, {}, partition_of) -
                                    ids.begin());
  };
  const std::size_t first = before(partitions.first);
  return {first, before(partitions.end) - first};
}

}  // namespace paceline
