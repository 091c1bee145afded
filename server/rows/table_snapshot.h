#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "common/protocol/packet.h"
#include "common/table/row_order.h"
#include "proto/tables.pb.h"
#include "server/rows/eviction.h"
#include "server/rows/stored_table.h"

namespace paceline {

class KeptRecords;

// A table as it was at one moment. It copies a row only just before the row changes or goes. A
// table may have several, and they may outlive it. For the table's thread.
//
// To make a table from snapshots, restore the latest one's state and evictions, and then the rows
// of each, oldest first. The first is read in full, and each other since the version before it.
class TableSnapshot {
 public:
  struct Counts {
    std::uint64_t rows = 0;
    std::uint64_t sightings = 0;

    bool operator==(const Counts&) const = default;
  };

  explicit TableSnapshot(StoredTable& table);
  TableSnapshot(const TableSnapshot&) = delete;
  TableSnapshot& operator=(const TableSnapshot&) = delete;
  ~TableSnapshot();

  PartitionRange partitions() const;
  const wire::TableState& state() const { return state_; }
  wire::Evictions evictions(std::uint32_t partition) const;

  // Of what has changed after version `since`, which is all for zero. Each call goes once through
  // the partition, so call them for a few partitions at a time.
  Counts count(std::uint32_t partition, std::uint64_t since) const;
  // Copies: the rows and then the sightings, each in order of place, in pieces of `rows_per_piece`.
  std::vector<Packet<wire::RowStates>> read(std::uint32_t partition, std::uint64_t since) const;

  // Frees the partition's copies, and makes no more. It cannot be counted or read again.
  void release(std::uint32_t partition);

  std::uint64_t bytes_held() const;

 private:
  std::shared_ptr<TableContents> table_;
  wire::TableState state_;
  std::vector<Eviction> evictions_;
  std::unique_ptr<KeptRecords> rows_;
  std::unique_ptr<KeptRecords> sightings_;
};

}  // namespace paceline
