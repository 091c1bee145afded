#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

namespace paceline {

// Where one step's time went on one worker, in seconds.
struct StepTime {
  double whole = 0;
  double for_others = 0;  // waits for the exchange, for other workers and for checkpoints
  double for_input = 0;
};

// Gives a worker's own time for a step. A loader that works ahead shows its pace only while it is
// waited for, so a worker that it holds up would seem fast as soon as its share had shrunk, and get
// it back. This remembers that pace, and lets go of it slowly.
class LoaderPace {
 public:
  // The loader works so many steps ahead.
  explicit LoaderPace(std::size_t lead);

  double own_time(std::uint64_t samples, const StepTime& time);

 private:
  bool is_starved() const;

  std::size_t window_;
  std::uint64_t samples_ = 0;
  std::deque<StepTime> recent_;  // of that many samples each
  double per_sample_ = 0;        // when it was last waited for
  double age_ = 0;               // steps since
  double half_life_;
};

}  // namespace paceline
