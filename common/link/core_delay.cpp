#include "common/link/core_delay.h"

#include <cmath>
#include <utility>

namespace paceline {

Seconds CoreDelay::mean(Time now) {
  constexpr Seconds kBetweenLooks{0.02};
  if (now < next_look_) return mean_;
  if (std::exchange(next_look_, now + kBetweenLooks) == Time()) {
    schedstat_.open("/proc/thread-self/schedstat");
  }
  std::int64_t ran = 0;
  std::int64_t waited = 0;
  std::uint64_t turns = 0;
  if (schedstat_.seekg(0) >> ran >> waited >> turns) note(std::chrono::nanoseconds(waited), turns);
  return mean_;
}

void CoreDelay::note(Seconds waited, std::uint64_t turns) {
  // In turns, so that it outlasts a pause, and one long wait counts for little.
  constexpr double kMemory = 128;
  if (turns <= turns_) return;
  const auto fresh = static_cast<double>(turns - std::exchange(turns_, turns));
  const Seconds each = (waited - std::exchange(waited_, waited)) / fresh;
  mean_ = each + (mean_ - each) * std::exp(-fresh / kMemory);
}

}  // namespace paceline
