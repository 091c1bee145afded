#include "worker/kvstore/position/position.h"

#include <map>
#include <set>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/kvstore/position/batch_assigner.h"

namespace paceline {
namespace {

constexpr std::uint64_t kEpochs = 3;

StepPlan random_plan(Random& random) {
  return {.samples = 1 + random.below(90), .batch = 1 + random.below(16), .end_epoch = kEpochs};
}

// How often each sample of each epoch was trained on.
class Uses {
 public:
  explicit Uses(const StepPlan& plan) : samples_(plan.samples), counts_(kEpochs * plan.samples) {}

  void add(const Assignment& done) {
    for (const Range& range : done.share) {
      for (std::uint64_t at = range.begin; at < range.end; ++at) {
        ++counts_.at(done.batch.epoch * samples_ + at);
      }
    }
  }
  bool each_once() const { return counts_ == std::vector(counts_.size(), 1); }

 private:
  std::uint64_t samples_;
  std::vector<int> counts_;
};

TEST_CASE("with nothing owed the steps of an epoch take every position once and in order") {
  Random random(GENERATE(range(0, 50)));
  const StepPlan plan = random_plan(random);
  Position position;
  CHECK(position.last_step(plan) == plan.steps());
  std::uint64_t used = 0;
  for (; !position.ends_run(plan); position = position.after(1, plan)) {
    if (position.ends_epoch(plan)) position = position.next_epoch();
    const std::uint64_t begin = used % plan.samples;
    const Range expected{begin, std::min(begin + plan.batch, plan.samples)};
    const GlobalBatch batch = position.batch(plan);
    REQUIRE((batch.epoch == used / plan.samples && batch.positions == Ranges{expected}));
    REQUIRE(batch.used_before == begin);
    used += expected.size();
  }
  CHECK(used == kEpochs * plan.samples);
  CHECK(position.step == kEpochs * plan.steps_per_epoch());
}

TEST_CASE("shares and passes cover a step once and fit the planned batch") {
  Random random(GENERATE(range(0, 100)));
  Ranges ranges;
  std::vector<std::uint64_t> expected;
  for (std::uint64_t at = 0, left = random.below(4); left > 0; --left) {
    const std::uint64_t begin = at + 1 + random.below(5);
    ranges.push_back({begin, begin + 1 + random.below(20)});
    for (at = begin; at < ranges.back().end; ++at) expected.push_back(at);
  }
  const int members = 1 + static_cast<int>(random.below(6));
  const std::uint64_t most = 1 + random.below(8);
  std::vector<std::uint64_t> taken;
  for (int place = 0; place < members; ++place) {
    const Ranges share = share_of(ranges, members, place);
    CHECK(size_of(share) == slice_of({0, expected.size()}, members, place).size());
    const std::vector<Range> passes = passes_of(share, most);
    CHECK_FALSE(passes.empty());
    for (const Range& pass : passes) {
      CHECK(pass.size() <= most);
      for (std::uint64_t at = pass.begin; at < pass.end; ++at) taken.push_back(at);
    }
  }
  CHECK(taken == expected);
}

TEST_CASE("sync steps use every sample once whoever is lost or joins") {
  Random random(GENERATE(range(0, 300)));
  const StepPlan plan = random_plan(random);
  Uses uses(plan);
  std::vector<BatchAssigner> assigners(1 + random.below(4), BatchAssigner(plan, {}));
  Terms terms;
  for (int regroups = 0;; ++regroups) {
    REQUIRE(regroups < 10'000);
    terms.members = static_cast<int>(assigners.size());
    for (terms.place = 0; terms.place < terms.members; ++terms.place) {
      BatchAssigner& assigner = assigners[terms.place];
      assigner.on_regroup(terms);
      assigner.rewind();
      REQUIRE(assigner.position() == assigners.front().position());
    }
    if (assigners.front().position().ends_run(plan)) break;
    for (BatchAssigner& assigner : assigners) {
      if (assigner.position().ends_epoch(plan)) assigner.begin_next_epoch();
    }

    const Position start = assigners.front().position();
    const std::uint64_t steps = random.below(start.steps_left_in_epoch(plan) + 1);
    terms = {.step = start.step + steps, .members_before = terms.members};
    std::vector<BatchAssigner> staying;
    for (int place = 0; place < terms.members_before; ++place) {
      const bool lost = !staying.empty() && random.below(4) == 0;
      const std::uint64_t finished = lost ? random.below(steps + 1) : steps;
      for (std::uint64_t step = 0; step < finished; ++step) {
        const Assignment next = assigners[place].next().value();
        const bool full = size_of(next.batch.positions) == plan.batch;
        REQUIRE((full || step + 1 == start.steps_left_in_epoch(plan)));
        uses.add(next);
      }
      if (lost) terms.lost.push_back({.place = place, .first_step = start.step + finished});
      if (!lost) staying.push_back(assigners[place]);
    }
    if (random.below(3) == 0) {
      staying.emplace_back(plan, staying.front().anchor());
    }
    assigners = staying;
  }
  CHECK(uses.each_once());
}

TEST_CASE("async steps use every sample once through regroups and resumes") {
  Random random(GENERATE(range(0, 300)));
  const StepPlan plan = random_plan(random);
  const std::uint64_t regroup_every = random.below(6);
  Uses uses(plan);
  std::uint64_t next = 0;
  std::set<std::uint64_t> open;
  const BatchAssigner::Lease lease = [&](std::uint64_t limit) -> std::optional<std::uint64_t> {
    if (!open.empty()) return open.extract(open.begin()).value();
    return next < limit ? std::optional(next++) : std::nullopt;
  };
  BatchAssigner assigner(plan, {}, lease, regroup_every);
  std::uint64_t finished = 0;
  for (int regroups = 0;; ++regroups) {
    REQUIRE(regroups < 10'000);
    assigner.on_regroup({.next_lease = next, .open_leases = {open.begin(), open.end()}});
    REQUIRE(assigner.position().step == finished);
    if (assigner.position().ends_run(plan)) break;
    if (random.below(4) == 0) {
      assigner = BatchAssigner(plan, assigner.position(), lease, regroup_every);
      next = finished;
      open.clear();
      continue;
    }
    if (assigner.position().ends_epoch(plan)) assigner.begin_next_epoch();
    std::set<std::uint64_t> unfinished;
    for (std::uint64_t left = random.below(9); left > 0; --left) {
      const std::optional<Assignment> assigned = assigner.next();
      if (!assigned) break;
      if (random.below(4) == 0) {
        unfinished.insert(assigned->batch.step);
      } else {
        uses.add(*assigned);
        ++finished;
      }
    }
    open.merge(unfinished);
  }
  CHECK(uses.each_once());
}

}  // namespace
}  // namespace paceline
