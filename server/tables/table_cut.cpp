#include "server/tables/table_cut.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_part.h"

namespace paceline {

TableCut::TableCut(std::map<std::uint32_t, StoredTable>& tables) {
  for (auto& [number, table] : tables) {
    tables_[number] = {.snapshot = std::make_unique<TableSnapshot>(table),
                       .held = {table.rows(), table.waiting()},
                       .next_to_count = table.partitions().first};
  }
}

void TableCut::list(wire::CheckpointContents& contents) const {
  for (const auto& [number, table] : tables_) {
    wire::CheckpointContents::Table& listed = *contents.add_tables();
    listed.set_table(number);
    *listed.mutable_state() = table.snapshot->state();
    listed.set_rows(table.held.rows);
    listed.set_sightings(table.held.sightings);
  }
}

void TableCut::want(const wire::TablesWanted& wanted) {
  if (std::exchange(wanted_, true)) return;
  std::map<std::uint32_t, Table> listed = std::exchange(tables_, {});
  for (const wire::TablesWanted::Table& each : wanted.tables()) {
    auto table = listed.extract(each.table());
    if (!table) fail("a checkpoint lacks table {}, which the scheduler wants", each.table());
    table.mapped().since = each.since();
    tables_.insert(std::move(table));
  }
}

// Each is gone through whole, however little of it has changed, and training waits meanwhile.
std::uint64_t TableCut::Table::partitions_in_part() const {
  constexpr std::uint64_t kMostRowsSeen = std::uint64_t{1} << 17;
  const PartitionRange all = snapshot->partitions();
  return std::max<std::uint64_t>(
      kMostRowsSeen * (all.end - all.first) / (held.rows + held.sightings + 1), 1);
}

std::optional<Packet<wire::TablePart>> TableCut::next_counts() {
  if (!wanted_) return std::nullopt;
  for (auto& [number, table] : tables_) {
    if (table.counted()) continue;
    Packet<wire::TablePart> part;
    part.header.set_table(number);
    for (std::uint64_t left = table.partitions_in_part(); left > 0 && !table.counted(); --left) {
      const std::uint32_t partition = table.next_to_count++;
      const TableSnapshot::Counts counts = table.snapshot->count(partition, table.since);
      wire::TablePart::Partition& listed = *part.header.add_partitions();
      listed.set_number(partition);
      *listed.mutable_evictions() = table.snapshot->evictions(partition);
      listed.set_rows(counts.rows);
      listed.set_sightings(counts.sightings);
      if (counts == TableSnapshot::Counts()) {
        table.snapshot->release(partition);
      } else {
        table.to_read.push_back(partition);
      }
    }
    return part;
  }
  forget_sent();
  return std::nullopt;
}

void TableCut::forget_sent() {
  std::erase_if(tables_, [](const auto& each) {
    return each.second.counted() && each.second.to_read.empty() && each.second.read.empty();
  });
}

std::optional<Packet<wire::TablePart>> TableCut::next_rows() {
  const auto is_counted = [](const auto& each) { return each.second.counted(); };
  if (!wanted_ || done() || !std::ranges::all_of(tables_, is_counted)) return std::nullopt;
  auto& [number, table] = *tables_.begin();
  Packet<wire::TablePart> part;
  part.header.set_table(number);
  std::uint64_t partitions_left = table.partitions_in_part();
  for (std::uint64_t bytes = 0; bytes < kTablePartBytes; table.read.pop_front()) {
    for (; table.read.empty() && !table.to_read.empty() && partitions_left > 0; --partitions_left) {
      for (auto& piece : table.snapshot->read(table.to_read.front(), table.since))
        table.read.push_back(std::move(piece));
      table.snapshot->release(table.to_read.front());
      table.to_read.pop_front();
    }
    if (table.read.empty()) break;
    auto& [rows, frames] = table.read.front();
    bytes += bytes_in(frames);
    *part.header.add_rows() = std::move(rows);
    for (Payload& frame : frames) part.payloads.push_back(std::move(frame));
  }
  forget_sent();
  return part;
}

std::uint64_t TableCut::bytes_held() const {
  std::uint64_t bytes = 0;
  for (const auto& [number, table] : tables_) bytes += table.snapshot->bytes_held();
  return bytes;
}

void restore_table(const wire::TablePart& part, std::span<const Payload> frames,
                   std::map<std::uint32_t, StoredTable>& tables) {
  const auto found = tables.find(part.table());
  if (found == tables.end()) fail("table {} was never initialised", part.table());
  StoredTable& table = found->second;
  const std::uint32_t width = table.spec().width;
  const auto pieces = split_rows(part, frames, width, state_shape(part.state(), width));
  if (table.state().SerializeAsString() != part.state().SerializeAsString())
    table.restore(part.state());
  for (const wire::TablePart::Partition& partition : part.partitions())
    table.restore(partition.number(), partition.evictions());
  for (const auto& [rows, fields] : pieces) table.restore(rows, fields);
}

}  // namespace paceline
