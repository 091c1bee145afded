#pragma once

// How rows count towards a table's memory limit. These sizes are close to the real ones, but fixed,
// so that a partition's contents alone decide what is evicted.

#include <cstdint>

#include "common/table/row_order.h"

namespace paceline {

inline constexpr std::uint64_t kNominalPartitionBytes = 128;

// Of a row with so many values and numbers of state. It also has an id, a stamp and an index entry.
constexpr std::uint64_t nominal_row_bytes(std::uint64_t numbers) { return 4 * numbers + 24; }

inline constexpr std::uint64_t kNominalSightingBytes = nominal_row_bytes(1);

// Room for two rows in each partition, under any optimizer.
constexpr std::uint64_t least_memory_limit(std::uint64_t width) {
  return kPartitions * (kNominalPartitionBytes + 2 * nominal_row_bytes(3 * width));
}

// A partition evicts when its rows and sightings take more than this...
constexpr std::uint64_t partition_budget(std::uint64_t memory_limit) {
  return memory_limit / kPartitions - kNominalPartitionBytes;
}

// ...and until they take no more than this, so that it seldom has to search for the oldest.
constexpr std::uint64_t eviction_target(std::uint64_t memory_limit) {
  return partition_budget(memory_limit) - partition_budget(memory_limit) / 8;
}

}  // namespace paceline
