#pragma once

#include <algorithm>
#include <cstddef>
#include <string>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/console.h"

namespace paceline {

inline std::string to_push(std::size_t keys) { return "to push " + format_count(keys, "key"); }

// Warns, ever more rarely, of an exchange that stands still although its peers are alive. All times
// are an AwakeClock's.
class StallWarning {
 public:
  // `timeout` is the job's.
  explicit StallWarning(Seconds timeout) : threshold_(std::max(2 * timeout, kShortest)) {}

  void note_progress(Seconds now) { progressed_ = now; }

  // `purpose` gives what the others are awaited for, as `to_push` does.
  template <typename Purpose>
  void check(bool waiting, Seconds now, const Purpose& purpose) {
    if (!waiting) progressed_ = now;
    if (now - progressed_ <= threshold_) return;
    warn(fmt::format(
        "this worker has waited {} for the others {}. One of them is slow, or they wait for "
        "different keys.",
        format_duration(threshold_), purpose()));
    threshold_ *= 2;
  }

 private:
  static constexpr Seconds kShortest{60};

  Seconds threshold_;
  Seconds progressed_{0};
};

}  // namespace paceline
