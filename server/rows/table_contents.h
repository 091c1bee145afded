#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/table/first_rows.h"
#include "common/table/row_optimizer.h"
#include "common/table/row_order.h"
#include "common/table/table_spec.h"
#include "proto/tables.pb.h"
#include "server/rows/eviction.h"
#include "server/rows/record_map.h"

namespace paceline {

// The state of a table's rows, as its TableState describes it. A change of rule touches no row:
// one with a stamp below `version` has `first` in all its state, whatever its memory holds.
struct RowStateLayout {
  RowStateLayout() = default;
  // Throws Error if the optimizer makes no sense.
  RowStateLayout(const wire::TableState& state, std::uint32_t width);

  bool is_set_at(std::uint32_t stamp) const { return stamp >= version; }

  StateShape shape;
  float first = 0;
  std::uint64_t version = 0;
};

// What a StoredTable holds, for the parts that change and read it.
struct TableContents {
  TableContents(std::string table_name, std::uint32_t table_key, const TableSpec& table_spec,
                PartitionRange range);

  std::uint32_t version() const { return static_cast<std::uint32_t>(state.version()); }
  std::size_t row_numbers() const { return spec.width + layout.shape.values(); }
  // Where the array begins in a row's body.
  std::size_t offset_of(wire::RowArray array) const {
    if (array == wire::ROW_VALUES) return 0;
    return spec.width + (array == wire::ROW_STATE_1 ? layout.shape.width : 0);
  }

  Eviction& eviction(std::uint32_t partition) { return evictions.at(partition - partitions.first); }
  const Eviction& eviction(std::uint32_t partition) const {
    return evictions.at(partition - partitions.first);
  }

  const std::string name;
  const std::uint32_t key;
  const TableSpec spec;
  const PartitionRange partitions;

  wire::TableState state;
  FirstRows first;        // as in `state`
  RowStateLayout layout;  // likewise
  RecordMap rows;
  RecordMap sightings;  // an id has a row or a sighting, never both
  std::vector<Eviction> evictions;
  std::uint64_t rows_evicted = 0;
};

}  // namespace paceline
