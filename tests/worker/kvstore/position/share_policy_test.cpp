#include "worker/kvstore/position/share_policy.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/kvstore/position/loader_pace.h"

namespace paceline {
namespace {

// Workers whose times follow from their shares, which take effect five steps after their cause.
struct TimedWorkers {
  TimedWorkers(std::uint64_t seed, std::vector<StepCost> given, std::uint64_t each,
               std::vector<ShareLimits> given_limits = {})
      : random(seed),
        costs(std::move(given)),
        batch(each * costs.size()),
        limits(given_limits.empty() ? std::vector(costs.size(), ShareLimits{1, batch})
                                    : std::move(given_limits)),
        policy(batch, unmeasured(limits)),
        coming(5, policy.shares()) {}

  static std::vector<SharePolicy::Worker> unmeasured(const std::vector<ShareLimits>& all) {
    std::vector<SharePolicy::Worker> workers;
    for (const ShareLimits& own : all) workers.push_back({own});
    return workers;
  }

  double time_of(std::size_t place, std::uint64_t samples) const {
    const std::uint64_t grain = limits[place].grain;
    return costs[place].of((samples + grain - 1) / grain * grain);
  }

  void run(int steps) {
    for (const int end = step + steps; step < end;) {
      std::vector<SharePolicy::Timing> timings;
      for (std::size_t place = 0; place < costs.size(); ++place) {
        const double factor = std::exp(noise * random.normal()) *
                              (random.uniform() < hiccups ? random.uniform(2, 20) : 1);
        timings.push_back(
            {shares()[place], time_of(place, shares()[place]) * factor, limits[place].most});
      }
      observe(timings);
    }
  }

  void observe(const std::vector<SharePolicy::Timing>& timings) {
    if (step > 0) policy.observe(timings);
    coming.push_back(policy.shares());
    ++step;
    if (coming[0] != coming[1]) changes.push_back(step);
    coming.pop_front();
  }

  const Shares& shares() const { return coming.front(); }

  double step_time(const Shares& of) const {
    double time = 0;
    for (std::size_t place = 0; place < of.size(); ++place) {
      time = std::max(time, time_of(place, of[place]));
    }
    return time;
  }

  // Against shares that are dealt out one sample at a time, to whoever is done with it first.
  double efficiency() const {
    Shares best;
    for (const ShareLimits& own : limits) best.push_back(own.least);
    for (auto left = batch - std::reduce(best.begin(), best.end()); left > 0; --left) {
      std::vector<double> ends;
      for (std::size_t place = 0; place < best.size(); ++place) {
        ends.push_back(best[place] < limits[place].most ? time_of(place, best[place] + 1) : 1e30);
      }
      ++best[std::ranges::min_element(ends) - ends.begin()];
    }
    return step_time(best) / step_time(shares());
  }

  Random random;
  std::vector<StepCost> costs;
  std::uint64_t batch;
  std::vector<ShareLimits> limits;
  SharePolicy policy;
  std::deque<Shares> coming;
  double noise = 0.003;
  double hiccups = 0;  // the chance that a step takes many times as long
  int step = 0;
  std::vector<int> changes;  // the steps that had new shares
};

std::vector<StepCost> unlike_costs(Random& random, double most_fixed) {
  std::vector<StepCost> costs(2 + random.below(7));
  for (StepCost& cost : costs) cost = {random.uniform(0, most_fixed), random.uniform(1, 4)};
  return costs;
}

TEST_CASE("a worker at a third of the speed gets a third of the others' share, in one change") {
  TimedWorkers job(1, {{0, 1}, {0, 1}, {0, 3}, {0, 1}}, 40);
  CHECK(job.shares() == Shares{40, 40, 40, 40});
  job.run(500);
  CHECK(job.shares() == Shares{48, 48, 16, 48});
  CHECK(job.changes == std::vector{8});
}

TEST_CASE("shares come near the best within 20 steps and then stay, whatever the fixed costs") {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    // Up to about half of a step.
    TimedWorkers job(seed, unlike_costs(random, seed % 2 == 0 ? 0 : 100), 64);
    job.run(20);
    CAPTURE(seed, job.shares(), job.changes);
    REQUIRE(job.efficiency() > 0.95);
    const std::size_t changes = job.changes.size();
    job.run(150);
    REQUIRE(job.efficiency() > 0.975);
    REQUIRE(job.changes.size() <= changes + 2);
  }
}

TEST_CASE("noise and late steps do not keep shares from settling") {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    TimedWorkers job(seed, unlike_costs(random, 30), 64);
    job.noise = 0.05;
    job.hiccups = 0.02;
    job.run(20);
    CAPTURE(seed, job.shares(), job.changes);
    REQUIRE(job.efficiency() > 0.75);
    job.run(100);
    const std::size_t changes = job.changes.size();
    job.run(200);
    REQUIRE(job.efficiency() > 0.92);
    REQUIRE(job.changes.size() <= changes + 2);
  }
}

TEST_CASE("equal workers keep their shares") {
  int changed = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    TimedWorkers job(seed, std::vector(2 + seed % 7, StepCost{10, 1}), seed % 2 == 0 ? 32 : 500);
    job.noise = std::array{0.003, 0.03, 0.2}[seed % 3];
    job.hiccups = 0.01;
    job.run(300);
    // As when all get longer sequences.
    for (StepCost& cost : job.costs) cost = {20, 2};
    job.run(100);
    changed += job.changes.empty() ? 0 : 1;
    CAPTURE(seed, job.shares(), job.changes);
    REQUIRE(job.efficiency() > 0.95);
  }
  CHECK(changed <= 1);
}

TEST_CASE("shares follow a device that slows down and recovers") {
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const std::size_t workers = seed == 0 ? 128 : 2 + seed % 7;
    TimedWorkers job(seed, std::vector(workers, StepCost{seed % 2 * 10.0, 1}), 32);
    job.noise = 0.005;
    job.run(30);
    job.costs.back().per_sample = job.random.uniform(1.5, 5);
    job.run(20);
    CAPTURE(seed, job.shares(), job.changes);
    REQUIRE(job.efficiency() > 0.95);
    job.run(30);
    job.costs.back().per_sample = 1;
    job.run(20);
    REQUIRE(job.shares().back() >= 29);
    REQUIRE(job.efficiency() > 0.95);
  }
}

TEST_CASE("a device whose speed keeps swinging is soon no longer followed") {
  TimedWorkers job(1, std::vector(4, StepCost{0, 1}), 32);
  for (int swing = 0; swing < 40; ++swing) {
    job.run(10);
    job.costs[0].per_sample = 2;
    job.run(5);
    job.costs[0].per_sample = 1;
  }
  CAPTURE(job.changes);
  CHECK(job.changes.size() <= 6);
  CHECK(job.shares() == Shares(4, 32));
}

TEST_CASE("shares hold the batch, and keep each worker's limits even as those change") {
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Random random(seed);
    std::vector<StepCost> costs = unlike_costs(random, 10);
    costs[0].per_sample = 1000;
    std::vector<ShareLimits> limits;
    while (limits.size() < costs.size()) {
      const std::uint64_t devices = 1 + random.below(4);
      limits.push_back({2 * devices, 32 + random.below(40), devices});
    }
    TimedWorkers job(seed, costs, 32, limits);
    for (int turn = 0; turn < 3; ++turn) {
      job.run(40);
      const Shares& shares = job.shares();
      CAPTURE(seed, turn, shares);
      REQUIRE(std::reduce(shares.begin(), shares.end()) == job.batch);
      REQUIRE(job.efficiency() > 0.95);
      for (std::size_t place = 0; place < shares.size(); ++place) {
        REQUIRE(shares[place] >= job.limits[place].least);
        REQUIRE(shares[place] <= job.limits[place].most);
      }
      job.limits[random.below(limits.size())].most = 32 + random.below(40);
    }
  }
}

TEST_CASE("limits that cannot hold the batch give way, a small worker's last") {
  const auto shares = [](std::uint64_t batch, const std::vector<ShareLimits>& limits) {
    return SharePolicy(batch, TimedWorkers::unmeasured(limits)).shares();
  };
  CHECK(shares(96, {{1, 32}, {1, 8}, {1, 32}}) == Shares{44, 8, 44});
  CHECK(shares(96, {{1, 8}, {1, 8}, {1, 8}}) == Shares{32, 32, 32});
  CHECK(shares(4, {{2, 4}, {2, 4}, {2, 4}}) == Shares{2, 1, 1});
  CHECK(shares(2, {{1, 4}, {1, 4}, {1, 4}}) == Shares{1, 1, 0});
}

TEST_CASE("known workers keep their speeds, and a newcomer counts as a typical one") {
  const ShareLimits any{1, 100};
  const SharePolicy policy(100, {{any, {0, 1}}, {any, {0, 3}}, {any, {}}, {any, {0, 1}}});
  CHECK(policy.shares() == Shares{30, 10, 30, 30});
}

TEST_CASE("a worker whose loader sets its pace keeps the share that the loader can fill") {
  // The loader delivers so many batches at once, and holds twice as many.
  const std::size_t burst = GENERATE(1, 4);
  CAPTURE(burst);
  TimedWorkers job(1, {{0, 2}, {0, 1}, {0, 1}, {0, 1}}, 64);
  LoaderPace pace(2 * burst);
  double now = 0;
  std::vector<double> taken;  // when each batch was
  std::vector<double> ready(burst);
  const auto run = [&](int steps) {
    const double start = now;
    for (int i = 0; i < steps; ++i) {
      const Shares shares = job.shares();
      double& process = ready[taken.size() % burst];
      const double asked = taken.size() < 2 * burst ? 0 : taken[taken.size() - 2 * burst];
      process = std::max(process, asked) + static_cast<double>(burst) * job.costs[0].of(shares[0]);
      const double input = std::max(process - now, 0.0);
      taken.push_back(now + input);
      const double own = input + 0.2 * static_cast<double>(shares[0]);
      const double whole =
          std::max(own, job.time_of(1, std::ranges::max(std::span(shares).subspan(1))));
      now += whole;
      std::vector<SharePolicy::Timing> timings{
          {shares[0], pace.own_time(shares[0], {whole, whole - own, input}), job.batch}};
      for (std::size_t place = 1; place < shares.size(); ++place) {
        timings.push_back({shares[place], job.time_of(place, shares[place]), job.batch});
      }
      job.observe(timings);
    }
    return (now - start) / steps;
  };
  run(100);
  const double step = run(3000);
  CAPTURE(job.changes, job.shares());
  CHECK(step < 1.04 * 256 / 3.5);
  CHECK(job.changes.size() < 60);

  job.costs[0].per_sample = 0.2;
  run(8000);
  CHECK(job.efficiency() > 0.9);
}

}  // namespace
}  // namespace paceline
