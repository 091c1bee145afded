#include "worker/data/loader/pool_sizer.h"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// The weight of the latest batch in an average.
constexpr double kRecency = 0.25;
// The pool shrinks only after this many batches on time, and then to this multiple of the need.
constexpr int kCalmBatches = 8;
constexpr double kHeadroom = 2;

}  // namespace

void PoolSizer::observe(const BatchCost& cost) {
  working_ += (cost.working - working_) * kRecency;
  blocked_ += (cost.blocked - blocked_) * kRecency;
  interval_ += (cost.interval - interval_) * kRecency;
  batches_on_time_ = cost.late ? 0 : std::min(batches_on_time_ + 1, kCalmBatches);
}

int PoolSizer::threads() const {
  // So many keep the cores busy. More would only take turns, and spoil each other's caches.
  double threads = limits_.cores;
  if (working_ > Seconds(0)) threads = std::round(threads * ((working_ + blocked_) / working_));
  if (limits_.on_demand && batches_on_time_ == kCalmBatches && interval_ > Seconds(0)) {
    threads = std::min(threads, std::ceil(kHeadroom * ((working_ + blocked_) / interval_)));
  }
  return static_cast<int>(std::clamp(threads, 1.0, 1.0 * limits_.threads));
}

}  // namespace paceline
