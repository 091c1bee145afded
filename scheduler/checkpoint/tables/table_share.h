#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/table/row_order.h"
#include "scheduler/checkpoint/tables/saved_tables.h"

namespace paceline {

// What one shard is still to get of a saved table: first what has been evicted, and then its rows
// in each layer. It does no I/O.
class TableShare {
 public:
  // The table is the outline's `index`, and the job's `number`. It outlives this, and so do its
  // layers, of which there is at least one.
  TableShare(const ManifestTable& table, std::span<const TableLayer> layers, std::size_t index,
             std::uint32_t number, PartitionRange partitions);

  bool done() const { return begun_ && next_.layer == layers_.size(); }

  // Fills in the next part, and returns where its frames lie if it has any.
  std::optional<TableRead> next(wire::TablePart& part);

 private:
  void seek();
  std::uint64_t held_in(std::uint32_t partition) const;

  const ManifestTable* table_;
  std::span<const TableLayer> layers_;
  std::uint32_t number_;
  PartitionRange partitions_;
  bool begun_ = false;
  TableRead next_;
  std::uint32_t partition_ = 0;  // of the next row
  std::uint64_t taken_ = 0;      // of that partition's
};

}  // namespace paceline
