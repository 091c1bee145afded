#include "worker/kvstore/position/balancer.h"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <list>
#include <mutex>
#include <numeric>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/kvstore/position/batch_assigner.h"

namespace paceline {
namespace {

// As a server's all-reduce: a sum ends once all workers that are still present have started it.
class SharedSums {
 public:
  void enter(int rank) { started_[rank] = sums_.size(); }

  void drop(int rank) {
    const std::lock_guard lock(mutex_);
    started_.erase(rank);
    changed_.notify_all();
  }

  Balancer::Sums start(int rank, const std::vector<double>& own) {
    const std::lock_guard lock(mutex_);
    const std::size_t number = started_.at(rank)++;
    if (number == sums_.size()) sums_.emplace_back(own.size());
    std::ranges::transform(sums_[number], own, sums_[number].begin(), std::plus());
    changed_.notify_all();
    return [this, number] {
      std::unique_lock waiting(mutex_);
      const auto has_started = [&](const auto& worker) { return worker.second > number; };
      invariant(changed_.wait_for(waiting, std::chrono::seconds(60),
                                  [&] { return std::ranges::all_of(started_, has_started); }),
                "all workers start each sum");
      return sums_[number];
    };
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int, std::size_t> started_;
  std::vector<std::vector<double>> sums_;
};

struct BalancedWorker {
  BalancedWorker(int its_rank, SharedSums& sums, Random& random, const StepPlan& plan,
                 const Position& start)
      : rank(its_rank),
        lead(random.below(7)),
        balancer(rank, lead, {2, plan.batch},
                 [this, &sums](const std::vector<double>& own) { return sums.start(rank, own); }),
        assigner(plan, start, balancer) {
    sums.enter(rank);
  }

  // Up to `end`, and reads ahead as a loader does.
  void run(std::uint64_t end) {
    for (std::uint64_t step = assigner.position().step; step < end; ++step) {
      while (ahead.size() <= lead) {
        std::optional<Assignment> next = assigner.next();
        if (!next) break;
        ahead.push_back(*next);
      }
      const Assignment now = ahead.front();
      ahead.pop_front();
      invariant(now.batch.step == step, "steps come in order");
      trained.push_back(now);
      balancer.time(step, step, {.whole = 1 + pace * static_cast<double>(size_of(now.share))});
    }
  }

  int rank;
  std::uint64_t lead;
  double pace = 1;
  Balancer balancer;
  BatchAssigner assigner;
  std::deque<Assignment> ahead;
  std::vector<Assignment> trained;
};

TEST_CASE("balanced workers use each sample once, whoever reads ahead, is lost, joins or resumes") {
  std::set<std::uint64_t> sizes;
  int debts_with_joiners = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const StepPlan plan{.samples = 1500 + random.below(3000), .batch = 48, .end_epoch = 3};
    std::vector<int> uses(plan.samples * plan.end_epoch);
    SharedSums sums;
    std::list<BalancedWorker> workers;
    int ranks = 0;
    Terms terms;
    const auto regroup = [&] {
      terms.members = static_cast<int>(workers.size());
      terms.place = 0;
      for (BalancedWorker& worker : workers) {
        if (!worker.assigner.on_regroup(terms)) worker.ahead.clear();
        REQUIRE(worker.assigner.position() == workers.front().assigner.position());
        ++terms.place;
      }
      terms.members_before = terms.members;
      terms.lost.clear();
    };
    const auto start = [&](const Position& position) {
      for (const BalancedWorker& worker : workers) sums.drop(worker.rank);
      workers.clear();
      for (auto left = 2 + random.below(3); left > 0; --left) {
        workers.emplace_back(ranks++, sums, random, plan, position);
      }
      regroup();
    };

    for (start({}); !workers.front().assigner.position().ends_run(plan);) {
      if (workers.front().assigner.position().ends_epoch(plan)) {
        for (BalancedWorker& worker : workers) worker.assigner.begin_next_epoch();
      }
      const Position position = workers.front().assigner.position();
      const std::uint64_t steps = std::min(position.steps_left_in_epoch(plan), random.below(40));
      terms.step = position.step + steps;
      const int victim = workers.size() > 1 && steps > 0 ? static_cast<int>(random.below(8)) : -1;
      std::vector<std::future<void>> running;
      for (BalancedWorker& worker : workers) {
        if (random.below(3) == 0) worker.pace = random.uniform(1, 5);
        std::uint64_t end = terms.step;
        const bool dies = std::ssize(running) == victim;
        if (dies) {
          end -= random.below(steps + 1);
          terms.lost.push_back({worker.rank, victim, end});
        }
        running.push_back(std::async(std::launch::async, [&worker, &sums, end, dies] {
          worker.run(end);
          if (dies) sums.drop(worker.rank);
        }));
      }
      for (std::future<void>& result : running) result.get();
      for (BalancedWorker& worker : workers) {
        for (const auto& [batch, share] : std::exchange(worker.trained, {})) {
          sizes.insert(size_of(share));
          for (const Range& range : share) {
            for (auto at = range.begin; at < range.end; ++at)
              ++uses[batch.epoch * plan.samples + at];
          }
        }
      }

      if (!terms.lost.empty()) {
        workers.erase(std::next(workers.begin(), victim));
        ++terms.generation;
      }
      if (workers.size() < 6 && random.below(3) == 0) {
        const BalancedWorker& veteran = workers.front();
        workers.emplace_back(ranks++, sums, random, plan, veteran.assigner.anchor())
            .balancer.adopt(veteran.balancer.record());
        ++terms.generation;
        debts_with_joiners += terms.lost.empty() ? 0 : 1;
      }
      regroup();
      if (random.below(10) == 0) start(Position(workers.front().assigner.position()));
    }
    REQUIRE(std::ranges::count(uses, 1) == std::ssize(uses));
  }
  CHECK(sizes.size() > 30);
  CHECK(debts_with_joiners > 20);
}

TEST_CASE("no step waits for a sum that was started less than two steps before") {
  const std::uint64_t lead = GENERATE(0, 3, 16);
  std::uint64_t timed = 0;
  std::vector<std::uint64_t> ages;
  Balancer balancer(0, lead, {1, 8}, [&](const std::vector<double>& own) -> Balancer::Sums {
    return [&, own, began = timed] {
      ages.push_back(timed - began);
      return own;
    };
  });
  BatchAssigner assigner({.samples = 800, .batch = 8, .end_epoch = 1}, {}, balancer);
  assigner.on_regroup({.members = 2});
  for (std::uint64_t ahead = 0; ahead < lead; ++ahead) assigner.next();
  for (std::uint64_t step = 0; step < 50; ++step) {
    assigner.next();
    timed = step;
    balancer.time(step, step, {.whole = 1});
    timed = step + 1;
  }
  // The first is the workers' introduction.
  REQUIRE(ages.size() > 30);
  CHECK(std::ranges::count(ages, 2) == std::ssize(ages) - 1);
}

TEST_CASE("a short batch is divided in proportion, with two samples for each if it has them") {
  Random random(1);
  for (int turn = 0; turn < 2000; ++turn) {
    Shares shares(1 + random.below(6));
    for (std::uint64_t& share : shares) share = 2 + random.below(turn % 2 == 0 ? 3 : 50);
    const std::uint64_t whole = std::reduce(shares.begin(), shares.end());
    const std::uint64_t size = turn % 5 == 0 ? whole : 1 + random.below(whole);
    std::uint64_t next = 100;
    for (int place = 0; place < std::ssize(shares); ++place) {
      const Ranges part = share_of({{100, 100 + size}}, shares, place);
      REQUIRE(size_of(part) <= shares[place]);
      REQUIRE(size_of(part) >= std::min<std::uint64_t>(size / shares.size(), 2));
      if (!part.empty()) REQUIRE(std::exchange(next, part.back().end) == part.front().begin);
    }
    REQUIRE(next == 100 + size);
  }
}

}  // namespace
}  // namespace paceline
