#include "worker/kvstore/position/position.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

void append(Ranges& ranges, Range range) {
  if (range.size() == 0) return;
  if (!ranges.empty() && ranges.back().end == range.begin) {
    ranges.back().end = range.end;
  } else {
    ranges.push_back(range);
  }
}

// The samples of `ranges` that have these numbers, counting from 0.
Ranges select(const Ranges& ranges, Range numbers) {
  Ranges selected;
  std::uint64_t before = 0;
  for (const Range& range : ranges) {
    const auto position = [&](std::uint64_t number) {
      return range.begin + std::clamp(number, before, before + range.size()) - before;
    };
    append(selected, {position(numbers.begin), position(numbers.end)});
    before += range.size();
  }
  return selected;
}

std::uint64_t samples_left(const Position& position, const StepPlan& plan) {
  return size_of(position.owed) + plan.samples - position.cursor;
}

}  // namespace

std::uint64_t size_of(const Ranges& ranges) {
  std::uint64_t size = 0;
  for (const Range& range : ranges) size += range.size();
  return size;
}

Ranges share_of(const Ranges& ranges, int count, int index) {
  return select(ranges, slice_of({0, size_of(ranges)}, count, index));
}

Ranges share_of(const Ranges& ranges, std::span<const std::uint64_t> shares, int place) {
  const std::uint64_t size = size_of(ranges);
  const std::uint64_t count = shares.size();
  // Batch norm wants two samples.
  const std::uint64_t base = std::min({std::uint64_t{2}, size / count, std::ranges::min(shares)});
  const auto above_base = [&](std::uint64_t workers) {
    const auto end = shares.begin() + static_cast<std::ptrdiff_t>(workers);
    return std::accumulate(shares.begin(), end, std::uint64_t{0}) - workers * base;
  };
  const auto start = [&](std::uint64_t before) {
    return before * base + (size - count * base) * above_base(before) /
                               std::max<std::uint64_t>(above_base(count), 1);
  };
  return select(ranges, {start(place), start(place + 1)});
}

std::vector<Range> passes_of(const Ranges& ranges, std::uint64_t most) {
  std::vector<Range> passes;
  for (const Range& range : ranges) {
    const auto count = static_cast<int>((range.size() + most - 1) / most);
    for (int pass = 0; pass < count; ++pass) passes.push_back(slice_of(range, count, pass));
  }
  if (passes.empty()) passes.emplace_back();
  return passes;
}

std::uint64_t Position::steps_left_in_epoch(const StepPlan& plan) const {
  return (samples_left(*this, plan) + plan.batch - 1) / plan.batch;
}

bool Position::ends_run(const StepPlan& plan) const { return last_step(plan) == step; }

std::uint64_t Position::last_step(const StepPlan& plan) const {
  if (epoch >= plan.end_epoch || step >= plan.most_steps) return step;
  const std::uint64_t later = (plan.end_epoch - epoch - 1) * plan.steps_per_epoch();
  return std::min(step + steps_left_in_epoch(plan) + later, plan.most_steps);
}

GlobalBatch Position::batch(const StepPlan& plan) const {
  invariant(!ends_epoch(plan), "an epoch that has ended has no next batch");
  Ranges left = owed;
  append(left, {cursor, plan.samples});
  return {step, epoch, cursor - size_of(owed), select(left, {0, plan.batch})};
}

Position Position::after(std::uint64_t steps, const StepPlan& plan) const {
  invariant(steps <= steps_left_in_epoch(plan), "a position moves within its epoch");
  const std::uint64_t taken = std::min(steps * plan.batch, samples_left(*this, plan));
  const std::uint64_t debt = size_of(owed);
  const std::uint64_t repaid = std::min(taken, debt);
  return {step + steps, epoch, cursor + taken - repaid, select(owed, {repaid, debt})};
}

void Position::owe(const Ranges& ranges) {
  Ranges all = std::exchange(owed, {});
  all.insert(all.end(), ranges.begin(), ranges.end());
  std::ranges::sort(all, {}, &Range::begin);
  for (const Range& range : all) {
    invariant(range.end <= cursor && (owed.empty() || owed.back().end <= range.begin),
              "only samples that were handed out can be owed, and only once");
    append(owed, range);
  }
}

}  // namespace paceline
