#include <algorithm>

#include "common/protocol/chunk_layout.h"
#include "tests/simulation/local_job.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

// Each answer has also been checked against the server's checksum as it came.
void require_one_model(const LocalOutcome& outcome) {
  REQUIRE(outcome.error == "");
  REQUIRE(outcome.ended);
  REQUIRE(outcome.left_pending == 0);
  REQUIRE(std::ranges::any_of(outcome.workers, std::identity(), &LocalOutcome::Worker::left));
  for (const LocalOutcome::Worker& worker : outcome.workers) {
    if (worker.left) REQUIRE((worker.own == outcome.saved));
    REQUIRE(worker.least_statistic >= 0);
  }
}

void require_same_model(const LocalScenario& scenario, const LocalOutcome& calm, int& failovers) {
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  REQUIRE((outcome.saved == calm.saved));
  failovers += outcome.failovers;
}

LocalScenario quorum_scenario(std::uint64_t seed) {
  return {.seed = seed,
          .workers = 4,
          .servers = 3,
          .min_workers = 2,
          .backups = true,
          .options = {.period = 12, .wire_type = Coding::kInt4, .fragments = 3},
          .steps = 120,
          .ticks_per_step = {20, 20, 20, 20, 20}};
}

TEST_CASE("one fragment with no delay in float32 is DiLoCo, weighted by samples") {
  const LocalScenario scenario{.options = {.period = 5,
                                           .outer_rate = 0.7F,
                                           .outer_momentum = 0.9F,
                                           .fragments = 1,
                                           .delay = 0},
                               .steps = 20};
  ToyWeights shared(scenario.sizes, 0);
  ToyValues momentum;
  for (const std::uint64_t size : scenario.sizes) momentum.emplace_back(size);
  for (int round = 0; round < 4; ++round) {
    std::vector<ToyWeights> own(3, shared);
    for (int step = 0; step < 15; ++step) own[step % 3].step(step % 3);
    for (std::size_t tensor = 0; tensor < momentum.size(); ++tensor) {
      for (std::size_t i = 0; i < momentum[tensor].size(); ++i) {
        float& weight = shared.values[tensor][i];
        float gradient = weight;
        for (int worker = 0; worker < 3; ++worker)
          gradient -= own[worker].values[tensor][i] * static_cast<float>(worker + 1) / 6;
        momentum[tensor][i] = 0.9F * momentum[tensor][i] + gradient;
        weight -= tensor == 1 ? gradient : 0.7F * (gradient + 0.9F * momentum[tensor][i]);
      }
    }
  }
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  CHECK(largest_difference(outcome.saved, shared.values) < 1e-5);
}

TEST_CASE("local steps give equal bytes whatever the timing, the servers and the backups") {
  LocalScenario scenario{.workers = 5, .sizes = {700, 9, 2 * kChunkElements + 5, 30}};
  scenario.options.wire_type = GENERATE(Coding::kFloat32, Coding::kInt8, Coding::kInt4);
  const LocalOutcome first = simulate(scenario);
  int failovers = 0;
  for (scenario.seed = 1; scenario.seed < 7; ++scenario.seed) {
    scenario.servers = static_cast<int>(1 + scenario.seed % 4);
    scenario.backups = scenario.servers > 1 && scenario.seed % 2 == 1;
    scenario.ticks_per_step = {static_cast<int>(scenario.seed), 1, 9};
    require_same_model(scenario, first, failovers);
  }
}

TEST_CASE("int4 takes just over four bits each way, and backups get the pushes as they came") {
  constexpr std::uint64_t kElements = 6 * kChunkElements;
  const LocalScenario scenario{.workers = 4, .backups = true, .sizes = {kElements, 1}, .steps = 12};
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  for (const LocalOutcome::Worker& worker : outcome.workers) {
    CHECK(worker.words_sent * 32.0 / (2 * kElements) == Approx(4.125).epsilon(1e-3));
    CHECK(worker.words_received == worker.words_sent);
  }
  // The first values, and two or three rounds of each fragment.
  CHECK(outcome.bytes_to_backups * 8.0 / kElements == Approx(32 + 4 * 4.125 * 8 / 3).epsilon(1e-3));
}

TEST_CASE("a reset or a failover at every tick changes no byte of local steps", "[slow]") {
  const auto [kind, victim, coding] = GENERATE(
      table<ServerEvent::Kind, int, Coding>({{ServerEvent::Kind::kKill, 0, Coding::kInt4},
                                             {ServerEvent::Kind::kKill, 1, Coding::kFloat32},
                                             {ServerEvent::Kind::kFreeze, 2, Coding::kInt8},
                                             {ServerEvent::Kind::kSignal, 1, Coding::kInt4}}));
  LocalScenario scenario{.seed = static_cast<std::uint64_t>(victim), .servers = 3, .backups = true};
  scenario.options.wire_type = coding;
  const LocalOutcome calm = simulate(scenario);
  int failovers = 0;
  for (int tick = 0; tick < calm.ticks; ++tick) {
    CAPTURE(kind, victim, tick);
    LocalScenario disturbed = scenario;
    disturbed.server_events = {{kind, tick, victim}, {ServerEvent::Kind::kJoin, tick + 25}};
    require_same_model(disturbed, calm, failovers);
    disturbed.server_events.clear();
    disturbed.resets.tick = tick;
    if (victim == 0) require_same_model(disturbed, calm, failovers);
  }
  if (kind != ServerEvent::Kind::kSignal) CHECK(failovers > calm.ticks / 2);
}

TEST_CASE("a backup that was filled in mid-run serves local steps with the same bytes") {
  LocalScenario scenario{.servers = 3, .backups = true, .steps = 90};
  const LocalOutcome calm = simulate(scenario);
  int failovers = 0;
  for (int turn = 0; turn < 12; ++turn) {
    CAPTURE(turn);
    scenario.server_events = {{ServerEvent::Kind::kKill, 10 + turn, 0},
                              {ServerEvent::Kind::kKill, calm.ticks * 2 / 3 + turn, 1 + turn % 2}};
    require_same_model(scenario, calm, failovers);
  }
  CHECK(failovers >= 24);
}

TEST_CASE("under a quorum nobody waits for a slow or a silent worker, and the slow one counts") {
  LocalScenario scenario = quorum_scenario(GENERATE(1, 2, 3, 4));
  scenario.ticks_per_step = {20, 21, 40, 20};
  scenario.events = {{Event::Kind::kFreeze, 700, 3}};
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  CHECK(outcome.lost == 1);
  for (const LocalOutcome::Worker& worker : outcome.workers) CHECK(worker.ticks_waited == 0);
  const LocalOutcome::Worker& slow = outcome.workers[2];
  CHECK(slow.steps == Approx(60).margin(2));
  CHECK(slow.legs >= 0.9 * outcome.workers[0].legs);
  CHECK(slow.late_legs <= slow.legs / 5);
  // One outer step in each period of the fastest, and the closing one.
  CHECK(outcome.most_updates <= 11);
  CHECK(distance_from_targets(outcome.saved) < 0.4);
}

TEST_CASE("a worker that has missed rounds catches up with their changes, and stalls nobody") {
  LocalScenario scenario = quorum_scenario(GENERATE(1, 2));
  const int periods = GENERATE(2, 6, 9);
  scenario.steps += 3 * scenario.options.period;
  scenario.pauses = {{1, 300, 300 + periods * 240}};
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  for (const int other : {0, 2, 3}) CHECK(outcome.workers[other].ticks_waited == 0);
  CHECK(outcome.workers[1].late_legs == scenario.sizes.size());
  CHECK(outcome.most_updates <= 14);
  // After a long pause it gets the whole values once.
  CHECK(outcome.workers[1].whole_legs == (periods == 9 ? 1 : 0));
}

TEST_CASE("a minority that has to wait ends its rounds by itself") {
  LocalScenario scenario = quorum_scenario(GENERATE(1, 2));
  scenario.workers = 2;
  scenario.ticks_per_step = {2, 2};
  scenario.pauses = {{1, 20, 3000}};
  const LocalOutcome outcome = simulate(scenario);
  require_one_model(outcome);
  CHECK(outcome.workers[0].steps == scenario.steps);
  CHECK(outcome.workers[1].steps < 20);
}

TEST_CASE("under a quorum a fault or a joiner at every tick leaves one model", "[slow]") {
  LocalScenario scenario = quorum_scenario(1);
  scenario.steps = 26;
  scenario.ticks_per_step = {4, 5, 9, 4, 4};
  const int ticks = simulate(scenario).ticks;
  int lost = 0;
  int entered = 0;
  int failovers = 0;
  for (int tick = 0; tick < ticks; ++tick) {
    std::vector<LocalScenario> cases(3, scenario);
    cases[0].events = {{tick % 2 == 0 ? Event::Kind::kKill : Event::Kind::kFreeze, tick, tick % 4}};
    cases[1].events = {{Event::Kind::kJoin, tick}};
    cases[2].server_events = {{ServerEvent::Kind::kKill, tick, tick % 3}};
    for (std::size_t which = 0; which < cases.size(); ++which) {
      CAPTURE(scenario.seed, tick, which);
      const LocalOutcome outcome = simulate(cases[which]);
      require_one_model(outcome);
      lost += outcome.lost;
      entered += outcome.entered;
      failovers += outcome.failovers;
    }
  }
  CHECK((lost > ticks / 2 && entered > ticks / 3 && failovers > ticks / 2));
}

TEST_CASE("under a quorum any mix of speeds, pauses and faults ends with one model", "[slow]") {
  std::uint64_t late_legs = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const auto below = [&](int limit) { return static_cast<int>(random.below(limit)); };
    LocalScenario scenario = quorum_scenario(seed);
    scenario.workers = 3 + below(3);
    scenario.options.period = 3 + below(10);
    scenario.options.wire_type = seed % 3 == 0 ? Coding::kFloat32 : Coding::kInt4;
    scenario.steps = 100;
    for (int& ticks : scenario.ticks_per_step) ticks = 1 + below(below(3) == 0 ? 90 : 8);
    for (int worker = 0; worker < 3; ++worker) {
      const int from = below(400);
      scenario.pauses.push_back({worker, from, from + 1 + below(400)});
    }
    scenario.events = {{Event::Kind::kJoin, below(400)},
                       {Event::Kind::kKill, below(600), below(3)}};
    scenario.server_events = {{ServerEvent::Kind::kKill, below(600), below(3)}};
    scenario.resets.one_in = 300;
    const LocalOutcome outcome = simulate(scenario);
    require_one_model(outcome);
    for (const LocalOutcome::Worker& worker : outcome.workers) late_legs += worker.late_legs;
  }
  CHECK(late_legs > 60);
}

}  // namespace
}  // namespace paceline::test
