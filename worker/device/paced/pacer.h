#pragma once

#include <algorithm>

#include "common/base/clock.h"

namespace paceline {

// Says when each piece of a stream's work ends. A thread wakes late from every sleep, and later
// still on a busy host, where a real device would have gone on. So that lateness is made up by the
// next piece, as far as that was already queued. Time spent idle never is.
class Pacer {
 public:
  // For work that takes `duration`, was queued at `queued`, and whose turn has come `now`.
  Time begin(Time queued, Time now, Seconds duration) {
    return due_ = std::max(queued, now - lateness_) + duration;
  }

  void end(Time now) { lateness_ = std::max(now - due_, Seconds(0)); }

 private:
  Time due_;
  Seconds lateness_{0};
};

}  // namespace paceline
