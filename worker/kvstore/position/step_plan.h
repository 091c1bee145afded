#pragma once

#include <algorithm>
#include <cstdint>

namespace paceline {

// How a run's epochs are cut into steps. Only an epoch's last step may be short. Position says
// which samples each step takes.
struct StepPlan {
  static constexpr std::uint64_t kMostSamples = std::uint64_t{1} << 53;  // in a run

  std::uint64_t samples = 1;  // in an epoch
  std::uint64_t batch = 1;    // in a step: all workers' in sync mode, one worker's in async
  // The run ends at whichever it reaches first.
  std::uint64_t end_epoch = 0;
  std::uint64_t most_steps = kMostSamples;

  std::uint64_t steps_per_epoch() const { return (samples + batch - 1) / batch; }

  // In the run, if it starts at the first and nothing is owed.
  std::uint64_t steps() const { return std::min(end_epoch * steps_per_epoch(), most_steps); }

  // In epochs since the start of the run.
  double progress(std::uint64_t epoch, std::uint64_t position) const {
    return static_cast<double>(epoch * samples + position) / static_cast<double>(samples);
  }
};

}  // namespace paceline
