// Steps that are clipped, or skipped for an overflow, under every kind of fault.

#include <algorithm>
#include <cmath>

#include "common/protocol/chunk_layout.h"
#include "tests/simulation/elastic_checks.h"
#include "tests/simulation/simulated_job.h"

namespace paceline::test {
namespace {

Scenario clipped_scenario(std::uint64_t seed) {
  return {.seed = seed,
          .workers = 3,
          .servers = 3,
          .sizes = {700, 9, 300, 30, 64},
          .rounds = 5,
          .optimizer = {.rule = UpdateRule::kAdam, .epsilon = 0.1F, .skips_overflow = true},
          .mean = true,
          .checkpoint_round = 2,
          .backups = true,
          .max_norm = 5};
}

// One server, which no fault meets.
Outcome simplest_outcome(Scenario scenario) {
  scenario.servers = 1;
  scenario.backups = false;
  return simulate(scenario);
}

void check_same_steps(const Outcome& outcome, const Outcome& simplest) {
  REQUIRE(outcome.ended);
  REQUIRE(outcome.error == "");
  REQUIRE((outcome.saved == simplest.saved));
  REQUIRE((outcome.workers == simplest.workers));
  REQUIRE(outcome.norms == simplest.norms);
  REQUIRE(outcome.left_pending == 0);
  if (outcome.saved_state) REQUIRE((outcome.checkpoint == simplest.checkpoint));
}

TEST_CASE("a step that overflows in one element leaves what no step at all would") {
  Scenario scenario = clipped_scenario(1);
  scenario.sizes.push_back(2 * kChunkElements + 3);
  const Outcome outcome = simulate(scenario);
  check_same_steps(outcome, simplest_outcome(scenario));
  for (int round = 0; round < scenario.rounds; ++round) {
    const double norm = outcome.norms.front().at(round);
    CHECK((is_spoiled(round) ? norm == HUGE_VAL : std::isfinite(norm) && norm > 5));
  }

  // Only the moments and Adam's counts carry a resumed run to the same bytes.
  Scenario resumed = scenario;
  resumed.checkpoint_round.reset();
  resumed.resumed = &outcome.saved_state.value();
  CHECK((simulate(resumed).saved == outcome.saved));

  scenario.omits_spoiled_steps = true;
  CHECK((simulate(scenario).saved == outcome.saved));
  scenario.max_norm = 6;
  CHECK((simulate(scenario).saved != outcome.saved));
}

TEST_CASE("a reset or a dead server at every tick changes no whole step", "[slow]") {
  const auto [blow, coding] = GENERATE(table<std::optional<ServerEvent::Kind>, Coding>(
      {{std::nullopt, Coding::kFloat32},
       {ServerEvent::Kind::kKill, Coding::kFloat32},
       {ServerEvent::Kind::kKill, Coding::kTwoBit},
       {ServerEvent::Kind::kFreeze, Coding::kFloat16},
       {ServerEvent::Kind::kSignal, Coding::kFloat32}}));
  Scenario scenario = clipped_scenario(5);
  scenario.coding = coding;
  const Outcome simplest = simplest_outcome(scenario);
  const Outcome calm = simulate(scenario);
  int struck = 0;
  for (int tick = calm.started_at + 1; tick < calm.ticks; ++tick) {
    CAPTURE(coding, tick);
    if (blow) {
      scenario.server_events = {{*blow, tick, tick % 3}};
    } else {
      scenario.resets.tick = tick;
    }
    const Outcome outcome = simulate(scenario);
    if (outcome.error == "interrupted by SIGTERM" && tick > calm.ticks * 3 / 4) continue;
    check_same_steps(outcome, simplest);
    struck += outcome.failovers > 0 || outcome.lost_to_resets > 0 ? 1 : 0;
  }
  CHECK(struck > calm.ticks / 3);
}

TEST_CASE("a backup that was filled in the middle of a step can finish that step", "[slow]") {
  Scenario scenario = clipped_scenario(3);
  scenario.servers = 4;
  scenario.rounds = 7;
  scenario.checkpoint_round.reset();
  const Outcome simplest = simplest_outcome(scenario);
  const int first = simulate(scenario).started_at + 60;
  int survived = 0;
  for (int tick = first; tick < first + 240; ++tick) {
    CAPTURE(tick);
    // The second is the server that has taken over from the first.
    scenario.server_events = {{ServerEvent::Kind::kKill, first + tick % 7 * 6, 1},
                              {ServerEvent::Kind::kKill, tick + 40, 2}};
    const Outcome outcome = simulate(scenario);
    if (outcome.error.ends_with("It had the only whole copy of a shard.")) continue;
    check_same_steps(outcome, simplest);
    survived += outcome.failovers > 2 ? 1 : 0;
  }
  CHECK(survived > 60);
}

// Sync workers have checked each step against the weights that they got. Returns the skipped steps.
int check_whole(const ElasticScenario& scenario, const ElasticOutcome& outcome) {
  REQUIRE(outcome.ended);
  REQUIRE(outcome.error == "");
  REQUIRE(outcome.broken_steps == 0);
  for (const std::vector<float>& weights : outcome.last_weights) {
    REQUIRE(weights == outcome.last_weights.front());
  }
  for (int sample = 0; sample < scenario.samples; ++sample) {
    for (const std::vector<float>& weights : outcome.saved) {
      REQUIRE(std::isfinite(weights[sample]));
      if (!outcome.unfinished.contains(sample))
        REQUIRE(weights[sample] == outcome.saved[0][sample]);
    }
  }
  int skipped = 0;
  for (const auto& [step, norms] : outcome.norms) {
    REQUIRE(norms.size() == 1);
    skipped += std::isfinite(*norms.begin()) ? 0 : 1;
  }
  return skipped;
}

TEST_CASE("a step is whole whenever a worker or its host is lost or one joins or the job stops",
          "[slow]") {
  const auto [mode, kind, with_server] =
      GENERATE(table<wire::Mode, Event::Kind, bool>({{wire::SYNC, Event::Kind::kKill, false},
                                                     {wire::SYNC, Event::Kind::kKill, true},
                                                     {wire::SYNC, Event::Kind::kFreeze, true},
                                                     {wire::SYNC, Event::Kind::kJoin, false},
                                                     {wire::SYNC, Event::Kind::kStop, false},
                                                     {wire::SYNC, Event::Kind::kSigterm, false},
                                                     {wire::ASYNC, Event::Kind::kKill, true}}));
  ElasticScenario scenario{
      .seed = 2, .mode = mode, .servers = 3, .samples = 21, .backups = with_server, .max_norm = 2};
  if (mode == wire::ASYNC) scenario.batch = 3;
  const ElasticOutcome calm = simulate(scenario);
  REQUIRE(check_whole(scenario, calm) == 1);
  // The first step has a sample for each element of its batch, in each key.
  REQUIRE(calm.saved[0][0] == Approx(-2 / std::sqrt(kKeys * scenario.batch)));
  REQUIRE(calm.saved[0][kSpoiledSample - 1] == 0);
  int changed = 0;
  for (int tick = 0; tick < calm.ticks; ++tick) {
    CAPTURE(scenario.mode, kind, with_server, tick);
    scenario.events = {{kind, tick, tick % 3}};
    if (with_server) {
      const bool freezes = kind == Event::Kind::kFreeze;
      scenario.server_events = {
          {freezes ? ServerEvent::Kind::kFreeze : ServerEvent::Kind::kKill, tick, tick % 3}};
    }
    ElasticOutcome outcome = simulate(scenario);
    const bool stopped = outcome.error.starts_with("interrupted");
    if (stopped && kind == Event::Kind::kStop) outcome.error.clear();
    check_whole(scenario, outcome);
    changed += outcome.last_steps != calm.last_steps ? 1 : 0;
  }
  CHECK(changed > calm.ticks / 10);
}

TEST_CASE("steps stay whole while workers come and go and connections are reset") {
  int completed = 0;
  constexpr int kSeeds = 80;
  for (int seed = 0; seed < kSeeds; ++seed) {
    CAPTURE(seed);
    ElasticScenario scenario = stormy_scenario(seed);
    scenario.max_norm = 2;
    scenario.resets.one_in = 100;
    const ElasticOutcome outcome = simulate(scenario);
    if (outcome.error.ends_with("It was the job's last worker.")) continue;
    check_whole(scenario, outcome);
    ++completed;
  }
  CHECK(completed > kSeeds / 2);
}

}  // namespace
}  // namespace paceline::test
