#include "server/rows/stored_table.h"

#include <bit>
#include <limits>
#include <numeric>
#include <optional>

#include "common/base/random.h"
#include "server/rows/table_snapshot.h"
#include "tests/server/rows/sharded_table.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

constexpr RowOptimizer kRowwise{.rule = RowRule::kRowwiseAdagrad};

Rows rows_of_ones(std::uint64_t first, std::size_t count, std::size_t width) {
  std::vector<std::uint64_t> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return {find_distinct(ids).ids, std::vector(count * width, 1.0F)};
}

PlainRecords all_records(ShardedTable& table) {
  std::vector<std::uint32_t> partitions(kPartitions);
  std::iota(partitions.begin(), partitions.end(), 0);
  return table.records(partitions);
}

TEST_CASE("threads share a large change and its evictions, and leave what one thread does") {
  const TableSpec spec{.width = 48, .admit_after = 2, .memory_limit = 2'000'000};
  const RowOptimizer adam{.rule = RowRule::kSparseAdam};
  ShardedTable alone(spec, 5, 1);
  ShardedTable shared(spec, 1, 3);
  std::optional<TableSnapshot> snapshot;
  PlainRecords at_snapshot;
  Random random(1);
  for (int step = 0; step < 8; ++step) {
    Rows gradient = rows_of_ones(700 * step, 3000, spec.width);
    for (float& value : gradient.values) value = static_cast<float>(random.uniform(-1, 1));
    alone.update(gradient, adam);
    shared.update(gradient, adam);
    if (step != 3) continue;
    snapshot.emplace(shared.shards[0]);
    at_snapshot = all_records(alone);
  }
  CHECK(shared.total(&StoredTable::rows_evicted) > 1000);
  CHECK((all_records(shared) == all_records(alone)));
  PlainRecords kept;
  for (std::uint32_t p = 0; p < kPartitions; ++p) kept.merge(records_in(snapshot->read(p, 0)));
  CHECK((kept == at_snapshot));
}

TEST_CASE("a row of width 16 with row-wise Adagrad takes under 100 bytes at any count") {
  // One partition is as full as in a table of 1,024 times the rows.
  std::vector<std::uint64_t> ids;
  for (std::uint64_t id = 0; ids.size() < 4000; ++id) {
    if (partition_of(id) == 0) ids.push_back(id);
  }
  StoredTable table("users", 0, {.width = 16}, {0, 1});
  const std::uint64_t empty = table.bytes();
  ThreadTeam team(1);
  const std::vector gradient(16, 1.0F);
  double most = 0;
  for (const std::uint64_t& id : ids) {
    table.update({{&id, 1}, gradient}, to_wire(kRowwise), team);
    if (table.rows() < 200) continue;
    most = std::max(most, static_cast<double>(table.bytes() - empty) / table.rows());
  }
  CHECK(most > 90);
  CHECK(most < 96);
}

TEST_CASE("a small table takes little memory, and a restart gives a large one's back") {
  ShardedTable table({.width = 16}, 1);
  table.update(rows_of_ones(0, 10, 16), kRowwise);
  CHECK(table.shards[0].bytes() < 32'000);
  table.update(rows_of_ones(0, 20'000, 16), kRowwise);
  CHECK(table.shards[0].bytes() > 20'000 * 84);
  wire::RowWrite restart;
  restart.mutable_restart();
  table.write({}, restart);
  CHECK(table.shards[0].bytes() < 32'000);
}

TEST_CASE("memory stays near its limit when sightings give way to rows and rows grow") {
  constexpr std::uint64_t kLimit = 2'000'000;
  ShardedTable table({.width = 4, .admit_after = 2, .memory_limit = kLimit}, 1);
  std::uint64_t next = 0;
  for (const RowRule rule : {RowRule::kSgd, RowRule::kAdagrad, RowRule::kSparseAdam}) {
    std::uint64_t most = 0;
    for (int step = 0; step < 20; ++step, next += 4000) {
      const Rows gradient = rows_of_ones(next, 4000, 4);
      table.update(gradient, {.rule = rule});
      if (rule != RowRule::kSgd) table.update(gradient, {.rule = rule});
      most = std::max(most, table.shards[0].bytes());
    }
    CHECK(most < 1.25 * kLimit);
    CHECK(table.shards[0].bytes() > 0.7 * kLimit);
  }
}

TEST_CASE("rows of the greatest width outlast a change of rule, in slabs of every size") {
  const TableSpec spec{.rows = 1000, .width = kMostTableWidth};
  ShardedTable table(spec, 1);
  Rows rows = rows_of_ones(0, 520, spec.width);  // 34 MB, which is beyond the slabs that double
  for (std::size_t i = 0; i < rows.ids.size(); ++i) rows.values[i * spec.width] = i;
  table.write(rows, {});
  const Rows gradient{{rows.ids[0]}, std::vector(spec.width, 1.0F)};
  table.update(gradient, {.rule = RowRule::kAdagrad, .learning_rate = 0.5});
  for (std::size_t i = 0; i < spec.width; ++i) rows.values[i] -= 0.5F;
  CHECK((table.scan(8).values == rows.values));
}

TEST_CASE("a snapshot copies only rows that change, each once, and none of a released partition") {
  ShardedTable table({.width = 16}, 1);
  table.write(rows_of_ones(0, 5000, 16), {});
  TableSnapshot snapshot(table.shards[0]);
  // The first update makes all rows longer.
  for (int step = 0; step < 3; ++step) table.update(rows_of_ones(4999, 100, 16), kRowwise);
  CHECK(snapshot.bytes_held() == 8 + 4 + 16 * 4);
  for (std::uint32_t p = 0; p < kPartitions; ++p) snapshot.release(p);
  table.update(rows_of_ones(0, 5000, 16), kRowwise);
  CHECK(snapshot.bytes_held() == 0);
}

TEST_CASE("a fetch of state that a table does not have gets no rows") {
  ShardedTable table({.width = 2}, 1);
  table.update(rows_of_ones(0, 1, 2), kRowwise);
  wire::RowFetch fetch;
  fetch.add_ids(0);
  fetch.set_array(wire::ROW_STATE_1);
  const auto [answer, frames] = table.shards[0].fetch(fetch);
  CHECK(frames.empty());
  CHECK(answer.steps() == 0);
}

TEST_CASE("an id that waited is admitted by its next sighting under a lower admit_after") {
  ShardedTable saved({.width = 2, .admit_after = 9}, 1);
  for (int step = 0; step < 5; ++step) saved.update(rows_of_ones(0, 1, 2), kRowwise);
  for (const std::uint32_t admit_after : {1, 3}) {
    ShardedTable table({.width = 2, .admit_after = admit_after}, 1);
    table.shards[0].restore(saved.shards[0].state());
    const auto [header, frames] = saved.shards[0].copy(partition_of(0)).at(0);
    table.shards[0].restore(header, frames);
    CHECK(all_records(table)[0].count == admit_after - 1);
    table.update(rows_of_ones(0, 1, 2), kRowwise);
    CHECK(table.shards[0].rows() == 1);
    CHECK(table.shards[0].waiting() == 0);
  }
}

TEST_CASE("a wrong change names the table and changes nothing") {
  StoredTable table("users", 0, {.rows = 100, .width = 2}, partitions_of(1, 2));
  ThreadTeam team(1);
  const wire::RowOptimizer sgd = to_wire(RowOptimizer());
  const auto refuses = [&](const Rows& rows, const std::string& cause) {
    CHECK_THROWS_WITH(table.update(rows.view(), sgd, team), Says("'users'") && Says(cause));
    CHECK_THROWS_WITH(table.write(rows.view(), {}), Says("'users'") && Says(cause));
  };
  // Ids 1, 0 and 101 are in partitions 580, 904 and 836, and 3 is in 116.
  refuses({{0, 1}, {1, 1, 1, 1}}, "out of order");
  refuses({{0, 0}, {1, 1, 1, 1}}, "repeat");
  refuses({{3, 0}, {1, 1, 1, 1}}, "not on this shard");
  refuses({{101}, {1, 1}}, "no id 101");
  refuses({{0}, {1, 1, 1}}, "width 2");
  CHECK_THROWS_WITH(table.update({}, to_wire(RowOptimizer{.learning_rate = 1e39}), team),
                    Says("'users'") && Says("learning rate"));
  wire::RowWrite write;
  write.set_array(wire::ROW_STATE_0);
  *write.mutable_optimizer() = sgd;
  CHECK_THROWS_WITH(table.write({}, write), Says("'users' has no state 0"));
  write.Clear();
  write.mutable_restart()->set_scale(std::numeric_limits<float>::infinity());
  CHECK_THROWS_WITH(table.write({}, write), Says("'users'") && Says("scale"));
  CHECK(table.state().ByteSizeLong() == 0);
  CHECK(table.rows() == 0);

  wire::TableState old;
  old.set_version(std::numeric_limits<std::uint32_t>::max() - 1);
  table.restore(old);
  table.update(rows_of_ones(0, 1, 2).view(), sgd, team);
  refuses(rows_of_ones(1, 1, 2), "4294967295 updates");
  CHECK(table.rows() == 1);
}

TEST_CASE("a restore refuses what is malformed, and changes nothing") {
  const TableSpec spec{.width = 2, .admit_after = 3};
  ShardedTable table(spec, 2);
  for (int step = 0; step < 3; ++step) table.update(rows_of_ones(3000 * step, 12'000, 2), kRowwise);
  StoredTable& shard = table.shards[0];
  const RowPieces pieces = shard.copy(7);
  REQUIRE(pieces.size() == 2);
  REQUIRE(pieces[0].header.rows() >= 2);
  table.update(rows_of_ones(0, 20'000, 2), kRowwise);
  const PlainRecords before = records_in(shard.copy(7));

  using Piece = Packet<wire::RowStates>;
  const auto refuses = [&](Piece piece, const std::string& cause, const auto& spoil) {
    spoil(piece);
    CHECK_THROWS_WITH(shard.restore(piece.header, piece.payloads), Says("'users'") && Says(cause));
  };
  const auto ending_in = [](std::size_t frame, const std::vector<float>& words) {
    return [=](Piece& piece) {
      const std::span<const float> old = piece.payloads[frame].values;
      std::vector<float> spoiled(old.begin(), old.end());
      std::ranges::copy_backward(words, spoiled.end());
      piece.payloads[frame] = copy_payload(spoiled);
    };
  };
  const auto word = [](std::uint32_t number) { return std::vector{std::bit_cast<float>(number)}; };
  const std::span<const float> ids = pieces[0].payloads[0].values;
  refuses(pieces[0], "not on this shard", [](Piece& p) { p.header.set_partition(600); });
  refuses(pieces[0], "not in partition 8", [](Piece& p) { p.header.set_partition(8); });
  refuses(pieces[0], "frame of ids", [](Piece& p) { p.header.set_rows(1U << 31); });
  refuses(pieces[0], "no rows", [](Piece& p) { p.header.set_rows(0); });
  refuses(pieces[0], "frame of state", [](Piece& p) { p.payloads.pop_back(); });
  refuses(pieces[0], "left over", [](Piece& p) { p.payloads.push_back(p.payloads[1]); });
  refuses(pieces[0], "frame of counts", [](Piece& p) { p.header.set_sightings(true); });
  refuses(pieces[0], "twice", ending_in(0, {ids[0], ids[1]}));
  refuses(pieces[0], "stamp 0", ending_in(1, word(0)));
  refuses(pieces[0], "stamp 5", ending_in(1, word(5)));
  refuses(pieces[1], "0 sightings", ending_in(2, word(0)));
  for (const Eviction eviction : {Eviction{2, 5}, Eviction{2, 2}}) {
    CHECK_THROWS_WITH(shard.restore(7, to_wire(eviction)), Says("cannot have evicted"));
  }
  wire::TableState state;
  state.set_version(std::uint64_t{1} << 32);
  CHECK_THROWS_WITH(shard.restore(state), Says("'users' cannot be at version"));
  CHECK((records_in(shard.copy(7)) == before));

  // Unspoiled, they take the places of rows and sightings alike, however often they come.
  PlainRecords expected = records_in(pieces);
  expected.insert(before.begin(), before.end());
  for (int again = 0; again < 2; ++again) {
    for (const auto& [header, frames] : pieces) shard.restore(header, frames);
  }
  CHECK((records_in(shard.copy(7)) == expected));
}

}  // namespace
}  // namespace paceline
