#pragma once

#include <algorithm>
#include <cstdint>

#include "worker/range.h"

namespace paceline {

struct Step {
  std::uint64_t number = 0;  // over the whole run
  std::uint64_t epoch = 0;
  Range positions;  // in that epoch's order
};

// Which samples each step takes while nothing is owed; see position.h. Only an epoch's last step
// may be short.
struct StepPlan {
  static constexpr std::uint64_t kMostSamples = std::uint64_t{1} << 53;  // in a run

  std::uint64_t samples = 1;  // in an epoch
  std::uint64_t batch = 1;    // in a step: all workers' in sync mode, one worker's in async
  std::uint64_t steps = 0;    // in the run, if it starts at the first and nothing is owed
  // The run ends at whichever it reaches first.
  std::uint64_t end_epoch = 0;
  std::uint64_t most_steps = kMostSamples;

  std::uint64_t steps_per_epoch() const { return (samples + batch - 1) / batch; }

  // Epochs that the run enters.
  std::uint64_t epochs() const { return (steps + steps_per_epoch() - 1) / steps_per_epoch(); }

  Step step(std::uint64_t number) const {
    const std::uint64_t begin = number % steps_per_epoch() * batch;
    return {number, number / steps_per_epoch(), {begin, std::min(begin + batch, samples)}};
  }

  // In epochs since the start of the run.
  double progress(std::uint64_t epoch, std::uint64_t position) const {
    return static_cast<double>(epoch * samples + position) / static_cast<double>(samples);
  }
};

}  // namespace paceline
