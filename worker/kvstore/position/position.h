#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/kvstore/position/step_plan.h"
#include "worker/range.h"

namespace paceline {

// Positions in one epoch's order: ascending ranges that neither touch nor are empty.
using Ranges = std::vector<Range>;

std::uint64_t size_of(const Ranges& ranges);

// What slice_of makes of one range, for several taken as one.
Ranges share_of(const Ranges& ranges, int count, int index);

// The same for workers that take `shares` of a whole batch. A short one is divided in proportion,
// and nobody then gets more than its share.
Ranges share_of(const Ranges& ranges, std::span<const std::uint64_t> shares, int place);

// Cuts each range into the fewest near-equal parts of at most `most` samples. No ranges give one
// empty part, since a worker without samples still takes part in a step.
std::vector<Range> passes_of(const Ranges& ranges, std::uint64_t most);

// The samples of one update.
struct GlobalBatch {
  std::uint64_t step = 0;
  std::uint64_t epoch = 0;
  std::uint64_t used_before = 0;  // of that epoch's samples
  Ranges positions;
};

// How far a run has come. It is all that a data loader needs to go on, and does not depend on the
// number of workers. All positions below the cursor have been trained on, except those that are
// owed.
struct Position {
  std::uint64_t step = 0;  // how many are done
  std::uint64_t epoch = 0;
  std::uint64_t cursor = 0;
  Ranges owed;

  bool operator==(const Position&) const = default;

  std::uint64_t steps_left_in_epoch(const StepPlan& plan) const;
  bool ends_epoch(const StepPlan& plan) const { return steps_left_in_epoch(plan) == 0; }
  bool ends_run(const StepPlan& plan) const;

  // What the run's count of steps will come to, if nothing more is owed.
  std::uint64_t last_step(const StepPlan& plan) const;

  // The next step's samples, owed ones first. The epoch has not ended.
  GlobalBatch batch(const StepPlan& plan) const;

  // So many steps later, within this epoch.
  Position after(std::uint64_t steps, const StepPlan& plan) const;

  Position next_epoch() const { return {.step = step, .epoch = epoch + 1}; }

  // `ranges` lie below the cursor, and are not owed yet.
  void owe(const Ranges& ranges);
};

}  // namespace paceline
