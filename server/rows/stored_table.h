#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/base/thread_team.h"
#include "common/protocol/packet.h"
#include "common/table/row_order.h"
#include "common/table/rows.h"
#include "common/table/table_spec.h"
#include "proto/tables.pb.h"

namespace paceline {

class RowScanner;
struct TableContents;

// One shard's partitions of a table. What it holds follows from its changes alone: not from the
// other partitions, the threads, the processor or a hash map's order. A call that throws Error has
// changed nothing, and the message names the table. Lists of ids must be in order, in its
// partitions and in its range, which `check` tells. After std::bad_alloc from a change or a
// restore, it can only be destroyed. For one thread at a time.
class StoredTable {
 public:
  // `key` is the table's number in messages.
  StoredTable(std::string name, std::uint32_t key, const TableSpec& spec,
              PartitionRange partitions);
  StoredTable(const StoredTable&) = delete;
  StoredTable& operator=(const StoredTable&) = delete;
  ~StoredTable();

  const std::string& name() const;
  const TableSpec& spec() const;
  PartitionRange partitions() const;
  const wire::TableState& state() const;

  void check(std::span<const std::uint64_t> ids) const;
  // Of a row in that array under that optimizer. Throws Error if there is no such array.
  std::uint32_t width_of(wire::RowArray array, const wire::RowOptimizer& optimizer) const;

  // Each of these two is one change, also with no rows, and raises the version.
  void update(const RowsView& gradient, const wire::RowOptimizer& optimizer, ThreadTeam& team);
  void write(const RowsView& rows, const wire::RowWrite& write);

  // Without the serial. Several threads may fetch at once. For an array of state that the table
  // does not have, the answer has no frame and no steps.
  Packet<wire::RowAnswer> fetch(const wire::RowFetch& fetch) const;
  Packet<wire::RowAnswer> scan(const wire::RowScan& scan);

  // All of one partition, as copies.
  std::vector<Packet<wire::RowStates>> copy(std::uint32_t partition) const;
  wire::Evictions evictions(std::uint32_t partition) const;

  // These three put such things in place, and are no changes. The state comes first.
  void restore(const wire::TableState& state);
  // Empties the partition.
  void restore(std::uint32_t partition, const wire::Evictions& evictions);
  // A row takes the place of the same id's row or count. What lies at or below the partition's
  // horizon is left out. Rows that are older than the table's state may come with any other state.
  void restore(const wire::RowStates& states, std::span<const Payload> frames);

  std::uint64_t rows() const;
  std::uint64_t waiting() const;       // ids that await admission
  std::uint64_t rows_evicted() const;  // by this object, under the memory limit
  std::uint64_t bytes() const;         // of memory, without its snapshots'

 private:
  friend class TableSnapshot;

  std::shared_ptr<TableContents> contents_;
  std::unique_ptr<RowScanner> scanner_;
};

}  // namespace paceline
