#include "server/rows/eviction.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>
#include <vector>

#include "common/table/memory_limit.h"
#include "server/rows/table_contents.h"

namespace paceline {
namespace {

// The stamps of a partition's rows or of its sightings.
class Stamps {
 public:
  explicit Stamps(std::span<const RecordMap::Entry> entries) : stamps_(entries.size()) {
    std::ranges::transform(entries, stamps_.begin(), &RecordMap::Entry::stamp);
  }

  std::uint64_t count_above(std::uint32_t horizon) const {
    std::uint32_t count = 0;
    for (const std::uint32_t stamp : stamps_) count += stamp > horizon ? 1 : 0;
    return count;
  }

 private:
  std::vector<std::uint32_t> stamps_;
};

std::uint64_t nominal_bytes(const TableContents& table, std::uint64_t rows,
                            std::uint64_t sightings) {
  return rows * nominal_row_bytes(table.row_numbers()) + sightings * kNominalSightingBytes;
}

// Returns how many rows went.
std::size_t evict_from(TableContents& table, std::uint32_t partition) {
  const std::vector<RecordMap::Entry> rows = table.rows.list(partition);
  const std::vector<RecordMap::Entry> sightings = table.sightings.list(partition);
  const Stamps row_stamps(rows);
  const Stamps sighting_stamps(sightings);
  const auto bytes_above = [&](std::uint32_t horizon) {
    return nominal_bytes(table, row_stamps.count_above(horizon),
                         sighting_stamps.count_above(horizon));
  };

  // The lowest horizon that leaves no more than the target, or else only the present stamp.
  std::uint32_t high = table.version() - 1;
  const std::uint64_t target =
      std::max(eviction_target(table.spec.memory_limit), bytes_above(high));
  if (nominal_bytes(table, rows.size(), sightings.size()) <= target) return 0;
  for (std::uint32_t low = table.eviction(partition).horizon; low < high;) {
    const std::uint32_t middle = std::midpoint(low, high);
    if (bytes_above(middle) <= target) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  table.eviction(partition) = {.horizon = high, .version = table.version()};
  table.sightings.erase_up_to(partition, sightings, high);
  return table.rows.erase_up_to(partition, rows, high);
}

}  // namespace

void enforce_memory_limit(TableContents& table, ThreadTeam& team) {
  if (const std::uint64_t limit = table.spec.memory_limit; limit != 0) {
    std::vector<std::uint32_t> full;
    for (std::uint32_t p = table.partitions.first; p < table.partitions.end; ++p) {
      if (nominal_bytes(table, table.rows.size(p), table.sightings.size(p)) >
          partition_budget(limit)) {
        full.push_back(p);
      }
    }
    std::vector<std::size_t> gone(full.size());
    team.run(full.size(), full.size() * partition_budget(limit),
             [&](std::size_t turn, int /*thread*/) { gone[turn] = evict_from(table, full[turn]); });
    table.rows_evicted += std::reduce(gone.begin(), gone.end());
  }
  table.rows.compact();
  table.sightings.compact();
}

}  // namespace paceline
