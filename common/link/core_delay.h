#pragma once

#include <cstdint>
#include <fstream>

#include "common/base/clock.h"

namespace paceline {

// For how long one thread has lately waited for a core each time that it could run. Zero where the
// kernel does not tell.
class CoreDelay {
 public:
  // Only that thread may call.
  Seconds mean(Time now);

  // With the thread's waits, and its turns on a core, since its start.
  void note(Seconds waited, std::uint64_t turns);
  Seconds mean() const { return mean_; }

 private:
  std::ifstream schedstat_;
  Time next_look_;
  Seconds waited_{0};
  std::uint64_t turns_ = 0;
  Seconds mean_{0};
};

}  // namespace paceline
