#include "server/rows/stored_table.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"
#include "server/rows/record_lists.h"
#include "server/rows/row_changes.h"
#include "server/rows/row_fetch.h"
#include "server/rows/row_scanner.h"
#include "server/rows/row_states.h"
#include "server/rows/table_contents.h"

namespace paceline {
namespace {

constexpr std::uint64_t kLastTableVersion = std::numeric_limits<std::uint32_t>::max();

// Puts the table's name before the text of an Error.
template <typename Call>
auto naming_table(const TableContents& table, const Call& call) {
  try {
    return call();
  } catch (const Error& error) {
    fail("table '{}': {}", table.name, error.what());
  }
}

void check_partition(const TableContents& table, std::uint32_t partition) {
  if (table.partitions.contains(partition)) return;
  fail("table '{}': partition {} is not on this shard", table.name, partition);
}

void check_array(const TableContents& table, wire::RowArray array) {
  if (wire::RowArray_IsValid(array)) return;
  fail("table '{}' has no array {}", table.name, static_cast<int>(array));
}

void check_room(const TableContents& table, std::size_t more) {
  if (std::max(table.rows.size(), table.sightings.size()) + more > RecordSlabs::kMostSlots) {
    fail("table '{}' cannot have more than {} rows on one shard.\n  Use more servers.", table.name,
         RecordSlabs::kMostSlots);
  }
}

void check_change(const TableContents& table, const RowsView& rows, std::size_t width) {
  if (rows.values.size() != rows.ids.size() * width) {
    fail("table '{}' got {} values for {} rows of width {}", table.name, rows.values.size(),
         rows.ids.size(), width);
  }
  if (table.state.version() == kLastTableVersion) {
    fail(
        "table '{}' has had {} updates and writes, which is the most.\n"
        "  To go on, write its rows into a new table.",
        table.name, kLastTableVersion);
  }
  check_room(table, rows.ids.size());
}

}  // namespace

StoredTable::StoredTable(std::string name, std::uint32_t key, const TableSpec& spec,
                         PartitionRange partitions)
    : scanner_(std::make_unique<RowScanner>()) {
  validate(spec, name);
  contents_ = std::make_shared<TableContents>(std::move(name), key, spec, partitions);
}

StoredTable::~StoredTable() = default;

const std::string& StoredTable::name() const { return contents_->name; }
const TableSpec& StoredTable::spec() const { return contents_->spec; }
PartitionRange StoredTable::partitions() const { return contents_->partitions; }
const wire::TableState& StoredTable::state() const { return contents_->state; }

void StoredTable::check(std::span<const std::uint64_t> ids) const {
  if (ids.empty()) return;
  if (!is_in_row_order(ids)) fail("table '{}' got ids that repeat or are out of order", name());
  check_partition(*contents_, partition_of(ids.front()));
  check_partition(*contents_, partition_of(ids.back()));
  if (!spec().rows) return;
  if (const std::uint64_t id = std::ranges::max(ids); id >= *spec().rows) {
    fail("table '{}' has {} rows, so it has no id {}", name(), *spec().rows, id);
  }
}

std::uint32_t StoredTable::width_of(wire::RowArray array,
                                    const wire::RowOptimizer& optimizer) const {
  check_array(*contents_, array);
  if (array == wire::ROW_VALUES) return spec().width;
  const StateShape shape =
      naming_table(*contents_, [&] { return state_shape(from_wire(optimizer), spec().width); });
  if (static_cast<std::uint32_t>(array) > shape.arrays) {
    fail("table '{}' has no state {} under that optimizer", name(), array - wire::ROW_STATE_0);
  }
  return shape.width;
}

void StoredTable::update(const RowsView& gradient, const wire::RowOptimizer& optimizer,
                         ThreadTeam& team) {
  check(gradient.ids);
  check_change(*contents_, gradient, spec().width);
  naming_table(*contents_, [&] { from_wire(optimizer); });
  scanner_->forget();
  apply_row_update(*contents_, gradient, optimizer, team);
}

void StoredTable::write(const RowsView& rows, const wire::RowWrite& write) {
  check(rows.ids);
  check_change(*contents_, rows, width_of(write.array(), write.optimizer()));
  naming_table(*contents_, [&] { from_wire(write.restart()); });
  scanner_->forget();
  apply_row_write(*contents_, rows, write);
}

Packet<wire::RowAnswer> StoredTable::fetch(const wire::RowFetch& fetch) const {
  check({fetch.ids().data(), static_cast<std::size_t>(fetch.ids().size())});
  check_array(*contents_, fetch.array());
  return answer_row_fetch(*contents_, fetch);
}

Packet<wire::RowAnswer> StoredTable::scan(const wire::RowScan& scan) {
  return scanner_->scan(*contents_, scan);
}

std::vector<Packet<wire::RowStates>> StoredTable::copy(std::uint32_t partition) const {
  const TableContents& table = *contents_;
  check_partition(table, partition);
  return pack_row_states(table, table.layout, partition, list_records(table.rows, partition),
                         list_records(table.sightings, partition));
}

wire::Evictions StoredTable::evictions(std::uint32_t partition) const {
  check_partition(*contents_, partition);
  return to_wire(contents_->eviction(partition));
}

void StoredTable::restore(const wire::TableState& state) {
  TableContents& table = *contents_;
  const FirstRows first = naming_table(table, [&] { return from_wire(state.first()); });
  const RowStateLayout layout =
      naming_table(table, [&] { return RowStateLayout(state, spec().width); });
  if (state.version() > kLastTableVersion || state.state_version() > state.version()) {
    fail("table '{}' cannot be at version {} with state from version {}", name(), state.version(),
         state.state_version());
  }
  scanner_->forget();
  // Rows that this state cannot describe are about to be replaced.
  const bool keeps_rows = state.version() >= table.version() &&
                          layout.version >= table.layout.version &&
                          layout.shape == table.layout.shape;
  for (std::uint32_t p = partitions().first; !keeps_rows && p < partitions().end; ++p) {
    restore(p, {});
  }
  table.state = state;
  table.first = first;
  table.layout = layout;
  table.rows.compact();
  table.sightings.compact();
  table.rows.resize_bodies(table.row_numbers(), spec().width);
}

void StoredTable::restore(std::uint32_t partition, const wire::Evictions& evictions) {
  TableContents& table = *contents_;
  check_partition(table, partition);
  if (evictions.version() > table.version() ||
      evictions.horizon() >= std::max(evictions.version(), 1U)) {
    fail("table '{}', at version {}, cannot have evicted up to version {} at version {}", name(),
         table.version(), evictions.horizon(), evictions.version());
  }
  scanner_->forget();
  for (RecordMap* map : {&table.rows, &table.sightings}) {
    map->close_snapshots(partition);
    map->clear(partition);
  }
  table.eviction(partition) = {.horizon = evictions.horizon(), .version = evictions.version()};
}

void StoredTable::restore(const wire::RowStates& states, std::span<const Payload> frames) {
  check_partition(*contents_, states.partition());
  check_room(*contents_, states.rows());
  scanner_->forget();
  naming_table(*contents_, [&] { restore_row_states(*contents_, states, frames); });
}

std::uint64_t StoredTable::rows() const { return contents_->rows.size(); }
std::uint64_t StoredTable::waiting() const { return contents_->sightings.size(); }
std::uint64_t StoredTable::rows_evicted() const { return contents_->rows_evicted; }

std::uint64_t StoredTable::bytes() const {
  const TableContents& table = *contents_;
  return sizeof table + table.rows.bytes() + table.sightings.bytes() +
         table.evictions.size() * sizeof(Eviction) + scanner_->bytes();
}

}  // namespace paceline
