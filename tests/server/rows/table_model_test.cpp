// Random changes, made alike to StoredTables and to a PlainTable.

#include <array>
#include <deque>
#include <iterator>
#include <memory>
#include <utility>

#include "common/base/random.h"
#include "server/rows/table_snapshot.h"
#include "tests/server/rows/plain_table.h"
#include "tests/server/rows/sharded_table.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

// Few, so that they fill. With 5 shards, two have none.
constexpr std::array<std::uint32_t, 4> kUsedPartitions = {0, 511, 512, 1023};

const std::vector<std::uint64_t>& used_ids() {
  static const std::vector<std::uint64_t> ids = [] {
    std::vector<std::uint64_t> found;
    for (std::uint64_t id = 0; found.size() < 120; ++id) {
      if (std::ranges::count(kUsedPartitions, partition_of(id)) > 0) found.push_back(id);
    }
    return find_distinct(found).ids;
  }();
  return ids;
}

class RandomChanges {
 public:
  explicit RandomChanges(std::uint64_t seed) : random_(seed) {
    spec.width = 1 + random_.below(5);
    if (seed % 5 == 0) spec.rows = std::ranges::max(used_ids()) + 1;
    if (seed % 5 >= 3) spec.admit_after = 2 + random_.below(2);
    if (seed % 5 == 2 || seed % 5 == 4) {
      spec.memory_limit = least_memory_limit(spec.width) + kPartitions * random_.below(500);
    }
  }

  template <typename... Tables>
  void change(Tables&... tables) {
    const std::uint64_t dice = random_.below(40);
    if (dice < 4) choose_optimizer();
    const StateShape shape = state_shape(optimizer_, spec.width);
    wire::RowWrite write;
    if (std::exchange(is_new_, false) || dice == 4) {
      *write.mutable_restart() =
          to_wire(FirstRows{static_cast<FirstRows::Kind>(random_.below(3)), 1, random_.bits()});
    } else if (dice % 13 == 0 && shape.arrays > 0) {
      write.set_array(static_cast<wire::RowArray>(1 + random_.below(shape.arrays)));
      *write.mutable_optimizer() = to_wire(optimizer_);
      write.set_steps(random_.below(9));
    } else if (dice % 13 != 0) {
      optimizer_.learning_rate = random_.uniform(0, 0.1);
      optimizer_.initial_accumulator = random_.uniform();
      const Rows gradient = some_rows(spec.width);
      (tables.update(gradient, optimizer_), ...);
      if (optimizer_.rule == RowRule::kAssign) choose_optimizer();
      return;
    }
    const Rows rows = some_rows(write.array() == wire::ROW_VALUES ? spec.width : shape.width);
    (tables.write(rows, write), ...);
  }

  std::uint64_t below(std::uint64_t bound) { return random_.below(bound); }

  TableSpec spec;

 private:
  void choose_optimizer() {
    optimizer_.rule = static_cast<RowRule>(random_.below(6));
    optimizer_.momentum = random_.below(3) == 0 ? 0 : 0.9;
  }

  // Positive, as some state must be.
  Rows some_rows(std::size_t width) {
    const double share = std::array{0.0, 0.05, 0.1, 0.1, 0.2, 0.7}[random_.below(6)];
    Rows rows;
    for (const std::uint64_t id : used_ids()) {
      if (random_.uniform() < share) rows.ids.push_back(id);
    }
    rows.values.resize(rows.ids.size() * width);
    for (float& value : rows.values) value = static_cast<float>(random_.uniform());
    return rows;
  }

  Random random_;
  RowOptimizer optimizer_{.rule = RowRule::kSparseAdam, .weight_decay = 0.01};
  bool is_new_ = true;
};

wire::RowFetch any_fetch(RandomChanges& changes, const PlainTable& model) {
  wire::RowFetch fetch;
  fetch.set_array(static_cast<wire::RowArray>(changes.below(model.shape().arrays + 1)));
  fetch.set_training(changes.below(2) == 0);
  return fetch;
}

std::size_t width_fetched(const wire::RowFetch& fetch, const TableSpec& spec, StateShape shape) {
  return fetch.array() == wire::ROW_VALUES ? spec.width : shape.width;
}

Rows rows_to_scan(const PlainRecords& records, std::size_t width) {
  Rows rows;
  for (const std::uint64_t id : used_ids()) {
    const auto found = records.find(id);
    if (found == records.end() || found->second.count > 0) continue;
    rows.ids.push_back(id);
    std::copy_n(found->second.numbers.begin(), width, std::back_inserter(rows.values));
  }
  return rows;
}

TEST_CASE("a stored table holds and answers what a plain one does, on any number of shards") {
  std::uint64_t evicted = 0;
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    RandomChanges changes(seed);
    PlainTable model(changes.spec);
    ShardedTable table(changes.spec, std::array{1, 2, 5}[seed % 3]);
    for (int step = 0; step < 60; ++step) {
      CAPTURE(seed, step);
      changes.change(model, table);
      const PlainRecords records = model.records();
      REQUIRE((table.records(kUsedPartitions) == records));
      REQUIRE(table.shards.back().state().steps() == model.steps());
      REQUIRE(table.total(&StoredTable::rows_evicted) == model.rows_evicted());

      const wire::RowFetch fetch = any_fetch(changes, model);
      Rows rows{.ids = used_ids()};
      table.fetch(fetch, rows, width_fetched(fetch, changes.spec, model.shape()));
      REQUIRE(rows.values == model.read(rows.ids, fetch.array(), fetch.training()));

      const Rows held = rows_to_scan(records, changes.spec.width);
      REQUIRE(table.total(&StoredTable::rows) == held.ids.size());
      REQUIRE(table.total(&StoredTable::waiting) == records.size() - held.ids.size());
      if (step % 6 != 0) continue;
      const Rows scanned = table.scan(1 + changes.below(20));
      REQUIRE(scanned.ids == held.ids);
      REQUIRE(scanned.values == held.values);
    }
    evicted += model.rows_evicted();
  }
  CHECK(evicted > 1000);
}

TEST_CASE("a fetch ahead, any changes and a fetch since give what a plain fetch does") {
  std::size_t spared = 0;
  for (std::uint64_t seed = 100; seed < 130; ++seed) {
    RandomChanges changes(seed);
    PlainTable model(changes.spec);
    ShardedTable table(changes.spec, 2);
    for (int trial = 0; trial < 30; ++trial) {
      CAPTURE(seed, trial);
      const StateShape shape = model.shape();
      wire::RowFetch fetch = any_fetch(changes, model);
      const std::size_t width = width_fetched(fetch, changes.spec, shape);
      Rows rows{.ids = used_ids(), .values = std::vector(used_ids().size() * width, -7.0F)};
      fetch.set_ahead(true);
      std::vector<bool> left_out = table.fetch(fetch, rows, width);
      left_out.flip();
      fetch.set_since(table.answered_version);
      Rows unused = rows;
      REQUIRE(table.fetch(fetch, unused, width) == left_out);

      for (int refresh = 0; refresh < 2; ++refresh) {
        for (auto left = changes.below(3); left > 0; --left) changes.change(model, table);
        if (fetch.array() != wire::ROW_VALUES && model.shape() != shape) break;
        const std::vector<bool> sent = table.fetch(fetch, rows, width);
        REQUIRE(rows.values == model.read(rows.ids, fetch.array(), fetch.training()));
        spared += std::count(sent.begin(), sent.end(), false);
        fetch.set_since(table.answered_version);
      }
    }
  }
  CHECK(spared > 30 * 30 * used_ids().size() / 2);
}

// Snapshots of all shards, and what the table held then.
struct TableMoment {
  TableMoment(ShardedTable& table, const PlainTable& table_model) : model(table_model) {
    for (StoredTable& shard : table.shards) shards.emplace_back(shard);
  }

  TableSnapshot& shard_with(std::uint32_t partition) {
    return shards[shard_of_partition(partition, static_cast<int>(shards.size()))];
  }

  RowPieces read(std::uint64_t since) {
    RowPieces all;
    for (const std::uint32_t p : kUsedPartitions) {
      TableSnapshot::Counts counts;
      for (const auto& piece : shard_with(p).read(p, since)) {
        (piece.header.sightings() ? counts.sightings : counts.rows) += piece.header.rows();
        all.push_back(piece);
      }
      REQUIRE(shard_with(p).count(p, since) == counts);
    }
    return all;
  }

  std::deque<TableSnapshot> shards;
  PlainTable model;
};

TEST_CASE("snapshots keep their moments under changes, and restore a table that goes on alike") {
  for (std::uint64_t seed = 200; seed < 240; ++seed) {
    CAPTURE(seed);
    RandomChanges changes(seed);
    PlainTable model(changes.spec);
    auto table = std::make_unique<ShardedTable>(changes.spec, 1 + seed % 2);
    std::deque<TableMoment> moments;
    for (int moment = 0; moment < 4; ++moment) {
      moments.emplace_back(*table, model);
      CHECK(moments.back().shards[0].bytes_held() == 0);
      for (auto left = changes.below(20); left > 0; --left) changes.change(model, *table);
    }
    // The three ways for a table to lose its rows without a change.
    if (seed % 4 == 0) table->shard_with(511).restore(511, {});
    if (seed % 4 == 1) table->shards[0].restore(wire::TableState());
    if (seed % 4 == 2) table.reset();

    TableMoment& last = moments.back();
    ShardedTable restored(changes.spec, std::array{1, 2, 5}[seed % 3]);
    for (StoredTable& shard : restored.shards) shard.restore(last.shards[0].state());
    for (const std::uint32_t p : kUsedPartitions) {
      restored.shard_with(p).restore(p, last.shard_with(p).evictions(p));
    }
    std::uint64_t since = 0;
    for (TableMoment& moment : moments) {
      PlainRecords expected = moment.model.records();
      REQUIRE((records_in(moment.read(0)) == expected));
      const RowPieces pieces = moment.read(since);
      std::erase_if(expected, [&](const auto& each) { return each.second.stamp <= since; });
      REQUIRE((records_in(pieces) == expected));
      for (const auto& [header, frames] : pieces) {
        restored.shard_with(header.partition()).restore(header, frames);
      }
      since = moment.shards[0].state().version();
    }
    for (int step = 0; step < 15; ++step) {
      REQUIRE((restored.records(kUsedPartitions) == last.model.records()));
      changes.change(last.model, restored);
    }
  }
}

}  // namespace
}  // namespace paceline
