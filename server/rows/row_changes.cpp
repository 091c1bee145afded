#include "server/rows/row_changes.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "common/protocol/table_conversion.h"
#include "common/table/row_kernels.h"

namespace paceline {
namespace {

// Some of a batch's ids, and where in the batch each is.
struct IdSubset {
  void add(std::uint64_t id, std::size_t index) {
    ids[size] = id;
    indices[size++] = index;
  }
  std::span<const std::uint64_t> view() const { return std::span(ids).first(size); }

  std::array<std::uint64_t, RecordMap::kBatch> ids;
  std::array<std::size_t, RecordMap::kBatch> indices;
  std::size_t size = 0;
};

// Counts a sighting of each, and leaves those that are admitted by it.
void keep_admitted(TableContents& table, IdSubset& missing) {
  std::array<Record, RecordMap::kBatch> sightings;
  table.sightings.find(missing.view(), sightings, 1);
  IdSubset unseen;
  const std::size_t count = std::exchange(missing.size, 0);
  for (std::size_t i = 0; i < count; ++i) {
    const Record sighting = sightings[i];
    if (!sighting) {
      unseen.add(missing.ids[i], i);
    } else if (sighting.count() + 1 < table.spec.admit_after) {
      table.sightings.touch(sighting, table.version());
      sighting.set_count(sighting.count() + 1);
    } else {
      missing.add(missing.ids[i], missing.indices[i]);
    }
  }
  table.sightings.insert(unseen.view(), table.version(), sightings);
  for (std::size_t i = 0; i < unseen.size; ++i) sightings[i].set_count(1);
}

struct RowOpening {
  bool by_admission = false;  // or else every missing row is made
  bool sets_values = false;   // so that a new row needs no first ones
};

// Stamps the rows of one batch, makes the missing ones, and gives their bodies with all state set.
// An id that is not admitted gets null.
void open_rows(TableContents& table, std::span<const std::uint64_t> ids, RowOpening opening,
               std::span<float*> bodies) {
  const std::size_t width = table.spec.width;
  const auto begin_state = [&](Record row) {
    std::fill_n(row.body() + width, table.layout.shape.values(), table.layout.first);
  };
  std::array<Record, RecordMap::kBatch> rows;
  table.rows.find(ids, rows, table.row_numbers());
  IdSubset missing;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const Record row = rows[i];
    if (!row) {
      bodies[i] = nullptr;
      missing.add(ids[i], i);
      continue;
    }
    const bool has_state = table.layout.is_set_at(row.stamp());
    table.rows.touch(row, table.version());
    if (!has_state) begin_state(row);
    bodies[i] = row.body();
  }
  if (missing.size == 0) return;
  if (table.spec.admit_after > 1) {
    if (opening.by_admission) keep_admitted(table, missing);
    table.sightings.erase(missing.view());
  }
  table.rows.insert(missing.view(), table.version(), rows);
  for (std::size_t i = 0; i < missing.size; ++i) {
    if (!opening.sets_values) make_first_row(table.first, missing.ids[i], {rows[i].body(), width});
    begin_state(rows[i]);
    bodies[missing.indices[i]] = rows[i].body();
  }
}

void drop_all_rows(TableContents& table) {
  for (std::uint32_t p = table.partitions.first; p < table.partitions.end; ++p) {
    table.rows.clear(p);
    table.sightings.clear(p);
    table.eviction(p) = {.horizon = table.version() - 1, .version = table.version()};
  }
}

// The rows' state begins afresh, unless the optimizer can go on with it.
void adopt_optimizer(TableContents& table, const wire::RowOptimizer& optimizer, ThreadTeam& team) {
  wire::TableState& state = table.state;
  if (!share_state(from_wire(state.optimizer()), from_wire(optimizer))) {
    state.set_steps(0);
    state.set_state_version(state.version());
  }
  *state.mutable_optimizer() = optimizer;
  table.layout = RowStateLayout(state, table.spec.width);
  if (table.rows.body_words() == table.row_numbers()) return;
  enforce_memory_limit(table, team);  // first, or longer rows would overrun it
  table.rows.resize_bodies(table.row_numbers(), table.spec.width);
}

// Where one of `turns` begins among `ids`. No two share a partition.
std::size_t start_of_turn(std::span<const std::uint64_t> ids, std::size_t turn, std::size_t turns) {
  const std::size_t even = ids.size() * turn / turns;
  return even == ids.size() ? even : run_of(ids, {.first = partition_of(ids[even])}).first;
}

}  // namespace

void apply_row_update(TableContents& table, const RowsView& gradient,
                      const wire::RowOptimizer& optimizer, ThreadTeam& team) {
  table.state.set_version(table.state.version() + 1);
  const bool assigns = optimizer.rule() == wire::RowOptimizer::ASSIGN;
  if (assigns) drop_all_rows(table);
  adopt_optimizer(table, optimizer, team);
  table.state.set_steps(table.state.steps() + 1);

  const std::span<const std::uint64_t> ids = gradient.ids;
  table.rows.reserve(ids.size());
  if (table.spec.admit_after > 1) table.sightings.reserve(ids.size());
  const RowStep step = prepare_row_step(from_wire(optimizer), table.state.steps());
  const std::size_t width = table.spec.width;
  constexpr std::size_t kTurnsForAThread = 4;
  const std::size_t turns =
      std::min(ids.size() / RecordMap::kBatch + 1, kTurnsForAThread * team.size());
  const std::size_t bytes = ids.size() * (width + table.row_numbers()) * sizeof(float);
  team.run(turns, bytes, [&](std::size_t turn, int /*thread*/) {
    const std::size_t start = start_of_turn(ids, turn, turns);
    const std::size_t end = start_of_turn(ids, turn + 1, turns);
    for_each_batch(end - start, [&](std::size_t first, std::size_t count) {
      std::array<float*, RecordMap::kBatch> bodies;
      open_rows(table, ids.subspan(start + first, count),
                {.by_admission = !assigns, .sets_values = assigns}, bodies);
      update_rows(step, std::span(bodies).first(count),
                  gradient.values.subspan((start + first) * width, count * width), width);
    });
  });
  enforce_memory_limit(table, team);
}

void apply_row_write(TableContents& table, const RowsView& rows, const wire::RowWrite& write) {
  ThreadTeam alone(1);
  wire::TableState& state = table.state;
  state.set_version(state.version() + 1);
  if (write.has_restart()) {
    drop_all_rows(table);
    *state.mutable_first() = write.restart();
    table.first = from_wire(write.restart());
    adopt_optimizer(table, {}, alone);
    state.clear_optimizer();
    state.set_steps(0);
  }
  const bool sets_values = write.array() == wire::ROW_VALUES;
  if (!sets_values) {
    adopt_optimizer(table, write.optimizer(), alone);
    state.set_steps(write.steps());
  }

  table.rows.reserve(rows.ids.size());
  const std::size_t width = sets_values ? table.spec.width : table.layout.shape.width;
  const std::size_t offset = table.offset_of(write.array());
  for_each_batch(rows.ids.size(), [&](std::size_t first, std::size_t count) {
    std::array<float*, RecordMap::kBatch> bodies;
    open_rows(table, rows.ids.subspan(first, count), {.sets_values = sets_values}, bodies);
    for (std::size_t i = 0; i < count; ++i) {
      std::copy_n(&rows.values[(first + i) * width], width, bodies[i] + offset);
    }
  });
  enforce_memory_limit(table, alone);
}

}  // namespace paceline
