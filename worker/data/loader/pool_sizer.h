#pragma once

#include "common/base/clock.h"

namespace paceline {

struct PoolLimits {
  int threads = 1;         // the most that are ever started
  int cores = 1;           // the most that decode at once; further threads only wait for reads
  bool on_demand = false;  // fewer work while the consumer is kept fed
};

// What one batch cost, and how it was taken.
struct BatchCost {
  Seconds working{};   // summed over the threads
  Seconds blocked{};   // by reads, likewise
  Seconds interval{};  // that the consumer spent elsewhere since it got the batch before
  bool late = false;   // the consumer had to wait for it
};

// Decides how many threads work. It reads no clock.
class PoolSizer {
 public:
  explicit PoolSizer(const PoolLimits& limits) : limits_(limits) {}

  void observe(const BatchCost& cost);

  // From 1 to the limit.
  int threads() const;

 private:
  PoolLimits limits_;
  // Moving averages.
  Seconds working_{};
  Seconds blocked_{};
  Seconds interval_{};
  int batches_on_time_ = 0;  // in a row
};

}  // namespace paceline
