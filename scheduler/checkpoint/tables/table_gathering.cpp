#include "scheduler/checkpoint/tables/table_gathering.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_part.h"
#include "common/table/row_order.h"
#include "scheduler/checkpoint/tables/table_file.h"

namespace paceline {
namespace {

[[noreturn]] void refuse_table_part(int shard) {
  fail("server {} sent a malformed part of a checkpoint's table", shard);
}

}  // namespace

TableGathering::TableGathering(const std::map<std::uint32_t, ManifestTable>& declared,
                               std::span<const wire::CheckpointContents* const> contents,
                               CheckpointSink& sink)
    : sink_(&sink),
      shards_(contents.size()),
      partitions_(declared.size(), std::vector<SavedPartition>(kPartitions)) {
  for (const auto& [number, as_declared] : declared) {
    const std::size_t index = tables_.size();
    numbers_.push_back(number);
    ManifestTable& table = tables_.emplace_back(as_declared);
    table.least_version = std::numeric_limits<std::uint64_t>::max();
    // Versions differ if a worker was lost while its change had reached only some shards.
    for (std::size_t shard = 0; shard < contents.size(); ++shard) {
      const wire::CheckpointContents::Table& held = find(*contents[shard], index);
      if (held.state().version() >= table.version) set_state(table, held.state());
      table.least_version = std::min(table.least_version, held.state().version());
      table.rows_held += held.rows();
      table.sightings_held += held.sightings();
      shards_[shard].versions.push_back(held.state().version());
    }
    for (const wire::CheckpointContents* each : contents) {
      const wire::CheckpointContents::Table& held = find(*each, index);
      if (held.rows() > 0 && state_shape(held.state(), table.spec.width) != table.state_shape())
        fault_ = fmt::format("only some servers had the new optimizer of table '{}'", table.name);
    }
  }
  for (int shard = 0; shard < std::ssize(shards_); ++shard) begin_counting(shard);
}

const wire::CheckpointContents::Table& TableGathering::find(
    const wire::CheckpointContents& contents, std::size_t table) const {
  for (const wire::CheckpointContents::Table& held : contents.tables()) {
    if (held.table() == numbers_[table]) return held;
  }
  fail("a checkpoint came without all of table '{}'", tables_[table].name);
}

void TableGathering::begin_counting(int shard) {
  const PartitionRange own = partitions_of(shard, static_cast<int>(shards_.size()));
  shards_[shard].next_partition.assign(tables_.size(), own.first);
  shards_[shard].early.clear();
}

void TableGathering::reopen(int shard, const wire::CheckpointContents& contents) {
  begin_counting(shard);
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    if (find(contents, index).state().version() != shards_[shard].versions[index])
      fault_ = "a server was lost while it was taken";
  }
}

std::optional<wire::TablesWanted> TableGathering::wanted() const {
  wire::TablesWanted wanted;
  if (tables_.empty()) return wanted;
  const std::optional<std::vector<std::uint64_t>> since = sink_->tables_since();
  if (!since || !fault_.empty()) return std::nullopt;
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    wire::TablesWanted::Table& table = *wanted.add_tables();
    table.set_table(numbers_[index]);
    table.set_since(since->at(index));
  }
  return wanted;
}

void TableGathering::add(int shard, const wire::TablePart& part,
                         const std::vector<Payload>& frames) {
  const auto number = std::ranges::find(numbers_, part.table());
  if (number == numbers_.end()) refuse_table_part(shard);
  for (const wire::TablePart::Partition& listed : part.partitions())
    count(shard, number - numbers_.begin(), listed);
  if (runs_.empty()) plan_if_counted();
  if (part.rows().empty()) return;
  if (runs_.empty()) return shards_[shard].early.push_back({part, frames});
  add_rows(shard, part, frames);
}

void TableGathering::count(int shard, std::size_t table, const wire::TablePart::Partition& listed) {
  const std::uint32_t number = listed.number();
  if (number != shards_[shard].next_partition[table]++ ||
      !partitions_of(shard, static_cast<int>(shards_.size())).contains(number))
    refuse_table_part(shard);
  const SavedPartition partition{listed.rows(), listed.sightings(), listed.evictions().horizon(),
                                 listed.evictions().version()};
  if (runs_.empty()) {
    partitions_[table][number] = partition;
    return;
  }
  // A new primary counts again, and its rows are written over those that have come.
  if (partition != partitions_[table][number]) refuse_table_part(shard);
  for (const bool sightings : {false, true}) {
    Run& run = runs_[table][number][sightings ? 1 : 0];
    run.next = run.end - partition.count(sightings);
  }
}

void TableGathering::plan_if_counted() {
  const int shards = static_cast<int>(shards_.size());
  for (int shard = 0; shard < shards; ++shard) {
    for (const std::uint32_t next : shards_[shard].next_partition) {
      if (next != partitions_of(shard, shards).end) return;
    }
  }
  checkpoint_write::TablePlan plan{partitions_};
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    auto& runs = runs_.emplace_back(kPartitions);
    for (const bool sightings : {false, true}) {
      std::uint64_t count = 0;
      for (std::uint32_t number = 0; number < kPartitions; ++number) {
        Run& run = runs[number][sightings ? 1 : 0];
        run.next = count;
        run.end = count += partitions_[index][number].count(sightings);
      }
      plan.bytes += count * bytes_per_row(tables_[index], sightings);
    }
    plan.bytes += kPartitions * sizeof(SavedPartition);
  }
  sink_->add(std::move(plan));
  for (int shard = 0; shard < shards; ++shard) {
    for (const auto& [part, frames] : std::exchange(shards_[shard].early, {}))
      add_rows(shard, part, frames);
  }
}

void TableGathering::add_rows(int shard, const wire::TablePart& part,
                              const std::vector<Payload>& frames) {
  const std::size_t index = std::ranges::find(numbers_, part.table()) - numbers_.begin();
  const ManifestTable& table = tables_[index];
  const PartitionRange own = partitions_of(shard, static_cast<int>(shards_.size()));
  // Small partitions follow each other in the file, and go to the disk together.
  std::array<std::vector<checkpoint_write::TableField>, 2> writes;
  std::array<std::uint64_t, 2> ends{};
  const auto flush = [&](std::size_t kind) {
    for (checkpoint_write::TableField& field : std::exchange(writes[kind], {}))
      sink_->add(std::move(field));
  };
  for (auto& [rows, fields] : split_rows(part, frames, table.spec.width, table.state_shape())) {
    if (!own.contains(rows.partition())) refuse_table_part(shard);
    const std::size_t kind = rows.sightings() ? 1 : 0;
    Run& run = runs_[index][rows.partition()][kind];
    if (rows.rows() > run.end - run.next) refuse_table_part(shard);
    if (run.next != ends[kind]) flush(kind);
    for (std::size_t field = 0; field < fields.size(); ++field) {
      const std::uint64_t words = fields[field].values.size() / rows.rows();
      if (field == writes[kind].size())
        writes[kind].push_back({index, rows.sightings(), field, run.next * words});
      writes[kind][field].frames.push_back(std::move(fields[field]));
    }
    ends[kind] = run.next += rows.rows();
  }
  flush(0);
  flush(1);
}

void TableGathering::require_all() const {
  const auto is_full = [](const std::array<Run, 2>& runs) {
    return runs[0].next == runs[0].end && runs[1].next == runs[1].end;
  };
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    if (runs_.empty() || !fault_.empty() || !std::ranges::all_of(runs_[index], is_full))
      fail("a checkpoint came without all of table '{}'", tables_[index].name);
  }
}

}  // namespace paceline
