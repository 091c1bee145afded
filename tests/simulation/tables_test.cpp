#include <algorithm>

#include "server/rows/stored_table.h"
#include "tests/simulation/table_job.h"
#include "tests/support/catch.h"
#include "tests/support/toy_tables.h"

namespace paceline::test {
namespace {

Rows read_directly(const StoredTable& table, std::vector<std::uint64_t> ids, bool training) {
  Rows rows{std::move(ids)};
  for (const std::uint64_t id : rows.ids) {
    wire::RowFetch fetch;
    fetch.add_ids(id);
    fetch.set_training(training);
    const Payload row = table.fetch(fetch).payloads.at(0);
    rows.values.insert(rows.values.end(), row.values.begin(), row.values.end());
  }
  return rows;
}

// What a sync job must come to, with no messages.
TableValues train_directly(const TableScenario& scenario) {
  TableValues values;
  ThreadTeam team(1);
  for (std::uint32_t key = 0; key < toy_tables().size(); ++key) {
    const ToyTable& toy = toy_tables()[key];
    StoredTable table("toy", key, toy.spec, {});
    table.write({}, toy_restart(key).terms.write());
    for (std::uint64_t step = 0; step < scenario.steps; ++step) {
      std::vector<TableChange> pushes;
      std::vector<WeightedRows> addends;
      for (int worker = 0; worker < scenario.workers; ++worker) {
        pushes.push_back(
            toy_push(key, worker, read_directly(table, toy_batch(key, worker, step), true)));
        addends.push_back({pushes.back().rows->view()});
      }
      table.update(sum_rows(addends, toy.spec.width).view(), to_wire(toy.optimizer), team);
    }
    if (key == kEvictingTable) REQUIRE(table.evictions(0).horizon() > 1);
    values.push_back(read_directly(table, toy.ids, false).values);
  }
  return values;
}

// Every push that was confirmed has landed once, and no other more than once.
void require_each_push_once(const TableOutcome& outcome, const std::vector<float>& counts) {
  const ToyTable& toy = toy_tables()[kCountsTable];
  for (int number = 0; number < std::ssize(outcome.workers); ++number) {
    const TableOutcome::Worker& worker = outcome.workers[number];
    std::vector<float> least(toy.ids.size());
    std::vector<float> most(toy.ids.size());
    for (std::size_t i = 0; i < worker.pushed.size(); ++i) {
      for (const std::uint64_t id : toy_batch(kCountsTable, number, worker.pushed[i])) {
        const auto row = std::ranges::find(toy.ids, id) - toy.ids.begin();
        least[row] += i < worker.confirmed ? 1 : 0;
        ++most[row];
      }
    }
    for (std::size_t row = 0; row < toy.ids.size(); ++row) {
      const float count = counts[row * toy.spec.width + number];
      if (count < least[row] || count > most[row]) FAIL("worker " << number << ", row " << row);
    }
  }
}

// Returns what all workers have read at the end.
TableValues require_sound(const TableOutcome& outcome) {
  REQUIRE(outcome.error == "");
  REQUIRE(outcome.ended);
  REQUIRE(outcome.left_pending == 0);
  const auto first = std::ranges::find(outcome.workers, true, &TableOutcome::Worker::left);
  REQUIRE(first != outcome.workers.end());
  for (const TableOutcome::Worker& worker : outcome.workers) {
    if (worker.left) REQUIRE((worker.read == first->read));
    REQUIRE(worker.stale_fetches == 0);
  }
  require_each_push_once(outcome, first->read[kCountsTable]);
  return first->read;
}

TEST_CASE("tables get equal bytes whatever the timing, the servers and fetching ahead") {
  TableScenario scenario{.workers = GENERATE(1, 3), .steps = 12};
  const TableValues expected = train_directly(scenario);
  for (scenario.seed = 0; scenario.seed < 10; ++scenario.seed) {
    CAPTURE(scenario.seed);
    scenario.servers = static_cast<int>(1 + scenario.seed % 5);
    scenario.backups = scenario.servers > 1 && scenario.seed % 2 == 1;
    scenario.fetches_ahead = scenario.seed % 3 != 0;
    REQUIRE((require_sound(simulate(scenario)) == expected));
  }
}

TEST_CASE("a reset or a failover at every tick changes no byte of a table", "[slow]") {
  const auto [kind, victim] =
      GENERATE(table<ServerEvent::Kind, int>({{ServerEvent::Kind::kKill, 0},
                                              {ServerEvent::Kind::kFreeze, 2},
                                              {ServerEvent::Kind::kSignal, 0}}));
  const TableScenario scenario{.seed = static_cast<std::uint64_t>(kind),
                               .workers = 2,
                               .servers = 3,
                               .backups = true,
                               .steps = 5};
  const TableValues expected = require_sound(simulate(scenario));
  const int ticks = simulate(scenario).ticks;
  int moves = 0;
  for (int tick = 0; tick < ticks; ++tick) {
    CAPTURE(kind, victim, tick);
    TableScenario disturbed = scenario;
    disturbed.server_events = {{kind, tick, victim}, {ServerEvent::Kind::kJoin, tick + 25}};
    const TableOutcome outcome = simulate(disturbed);
    REQUIRE((require_sound(outcome) == expected));
    moves += outcome.failovers > 0 || outcome.first_shard_moved ? 1 : 0;
    if (kind != ServerEvent::Kind::kKill) continue;
    disturbed.server_events.clear();
    disturbed.resets.tick = tick;
    REQUIRE((require_sound(simulate(disturbed)) == expected));
  }
  CHECK(moves > ticks / 2);
}

TEST_CASE("a backup that was filled while its tables changed has every push once") {
  TableScenario scenario{
      .servers = 3, .backups = true, .async = GENERATE(false, true), .steps = 30};
  const TableValues expected = train_directly(scenario);
  const int ticks = simulate(scenario).ticks;
  for (int turn = 0; turn < 4; ++turn) {
    CAPTURE(scenario.async, turn);
    scenario.server_events = {{ServerEvent::Kind::kKill, ticks / 6 + 7 * turn, 0},
                              {ServerEvent::Kind::kKill, ticks / 2 + turn, 1 + turn % 2}};
    const TableOutcome outcome = simulate(scenario);
    const TableValues values = require_sound(outcome);
    REQUIRE(outcome.failovers >= 2);
    if (!scenario.async) REQUIRE((values == expected));
  }
}

TEST_CASE("with a loss or a joiner at every tick, each push to a table lands once", "[slow]") {
  const bool async = GENERATE(false, true);
  const TableScenario scenario{
      .min_workers = 1, .backups = true, .async = async, .checks_rows = !async, .steps = 4};
  const int ticks = simulate(scenario).ticks;
  int lost = 0;
  int entered = 0;
  for (int tick = 0; tick < ticks; ++tick) {
    std::vector<TableScenario> cases(2, scenario);
    cases[0].events = {{tick % 2 == 0 ? Event::Kind::kKill : Event::Kind::kFreeze, tick, tick % 3}};
    cases[0].server_events = {{ServerEvent::Kind::kKill, tick + tick % 7 - 3, tick % 2}};
    cases[1].events = {{Event::Kind::kJoin, tick}};
    for (std::size_t which = 0; which < cases.size(); ++which) {
      CAPTURE(async, tick, which);
      const TableOutcome outcome = simulate(cases[which]);
      require_sound(outcome);
      lost += outcome.lost;
      entered += outcome.entered;
    }
  }
  CHECK((lost > ticks / 2 && entered > ticks / 4));
}

}  // namespace
}  // namespace paceline::test
