#pragma once

#include <algorithm>
#include <cstddef>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/console.h"

namespace paceline {

// Warns, ever more rarely, of an exchange that stands still although its peers are alive. All times
// are an AwakeClock's.
class StallWarning {
 public:
  // `timeout` is the job's.
  explicit StallWarning(Seconds timeout) : threshold_(std::max(2 * timeout, kShortest)) {}

  void note_progress(Seconds now) { progressed_ = now; }

  void check(std::size_t keys_in_flight, Seconds now) {
    if (keys_in_flight == 0) progressed_ = now;
    if (now - progressed_ <= threshold_) return;
    warn(fmt::format(
        "this worker has waited {} for the others to push {}. One of them is slow, or they wait "
        "for different keys.",
        format_duration(threshold_), format_count(keys_in_flight, "key")));
    threshold_ *= 2;
  }

 private:
  static constexpr Seconds kShortest{60};

  Seconds threshold_;
  Seconds progressed_{0};
};

}  // namespace paceline
