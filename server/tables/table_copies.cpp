#include "server/tables/table_copies.h"

#include <utility>

#include "common/base/error.h"

namespace paceline {

std::vector<LogEntry> copy_partition(const StoredTable& table, std::uint32_t key,
                                     std::uint32_t partition, wire::PushCounts counts) {
  std::vector<LogEntry> entries(1);
  wire::TableCopy& head = *entries.front().header.mutable_table_copy();
  head.mutable_rows()->set_table(key);
  head.mutable_rows()->set_partition(partition);
  *head.mutable_evictions() = table.evictions(partition);
  // The backup keeps these up to date itself from then on.
  if (partition == table.partitions().first) {
    *head.mutable_state() = table.state();
    *head.mutable_counts() = std::move(counts);
  }
  for (Packet<wire::RowStates>& piece : table.copy(partition)) {
    LogEntry& entry = entries.emplace_back(LogEntry{.payloads = std::move(piece.payloads)});
    *entry.header.mutable_table_copy()->mutable_rows() = std::move(piece.header);
  }
  return entries;
}

void adopt_copy(const LogEntry& entry, StoredTable& table) {
  const wire::TableCopy& copy = entry.header.table_copy();
  if (!table.partitions().contains(copy.rows().partition()))
    fail("a primary sent rows of table '{}' that are another shard's", table.name());
  if (copy.has_state()) table.restore(copy.state());
  if (copy.has_evictions()) return table.restore(copy.rows().partition(), copy.evictions());
  table.restore(copy.rows(), entry.payloads);
}

}  // namespace paceline
