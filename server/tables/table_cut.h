#pragma once

// A shard's tables on their way into a checkpoint, and back.

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "proto/checkpoint.pb.h"
#include "server/rows/table_snapshot.h"

namespace paceline {

// All of a shard's tables at one moment. Nothing is sent until the scheduler has said which rows it
// wants. Those are then counted, and then sent, with little work for each part.
class TableCut {
 public:
  // They go by the number of their keys.
  explicit TableCut(std::map<std::uint32_t, StoredTable>& tables);

  void list(wire::CheckpointContents& contents) const;
  // Only the first call counts. Throws Error for a table that was not listed.
  void want(const wire::TablesWanted& wanted);

  std::optional<Packet<wire::TablePart>> next_counts();
  // Nothing until all has been counted.
  std::optional<Packet<wire::TablePart>> next_rows();
  bool done() const { return tables_.empty(); }

  // Of the copies that have been made and not yet taken.
  std::uint64_t bytes_held() const;

 private:
  struct Table {
    std::unique_ptr<TableSnapshot> snapshot;
    TableSnapshot::Counts held;
    std::uint64_t since = 0;
    std::uint32_t next_to_count = 0;
    std::deque<std::uint32_t> to_read;  // partitions
    std::deque<Packet<wire::RowStates>> read;

    std::uint64_t partitions_in_part() const;
    bool counted() const { return next_to_count == snapshot->partitions().end; }
  };

  void forget_sent();

  std::map<std::uint32_t, Table> tables_;  // until they are sent
  bool wanted_ = false;
};

// Puts a part of a checkpoint in place. Parts may come again, from any of them on. Throws Error if
// it does not fit.
void restore_table(const wire::TablePart& part, std::span<const Payload> frames,
                   std::map<std::uint32_t, StoredTable>& tables);

}  // namespace paceline
