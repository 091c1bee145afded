#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "scheduler/report/json_view.h"

namespace paceline::report {

// A figure against the step, in bounded memory. As it grows, neighbouring points merge into
// stretches that keep their mean and their extremes.
class Series {
 public:
  static constexpr std::size_t kMostStretches = 400;

  struct Stretch {
    double step = 0;  // the mean of its points'
    double mean = 0;
    double lowest = 0;
    double highest = 0;
    std::uint64_t points = 0;
  };

  // A step before the last one means that the run went back, and drops what came after it. A value
  // that is not finite is only counted.
  void add(double step, double value);

  const std::vector<Stretch>& stretches() const { return stretches_; }
  bool empty() const { return stretches_.empty(); }
  std::uint64_t gaps() const { return gaps_; }
  // The value that was added last.
  double last() const { return last_; }

 private:
  std::vector<Stretch> stretches_;
  std::uint64_t points_per_stretch_ = 1;
  std::uint64_t gaps_ = 0;
  double last_ = kUnknown;
};

}  // namespace paceline::report
