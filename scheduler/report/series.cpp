#include "scheduler/report/series.h"

#include <algorithm>
#include <cmath>

namespace paceline::report {
namespace {

// Beyond any figure of a run, and small enough that differences stay finite.
constexpr double kLargest = 1e100;

Series::Stretch merge(const Series::Stretch& first, const Series::Stretch& second) {
  const std::uint64_t points = first.points + second.points;
  const double share = static_cast<double>(second.points) / static_cast<double>(points);
  return {.step = std::lerp(first.step, second.step, share),
          .mean = std::lerp(first.mean, second.mean, share),
          .lowest = std::min(first.lowest, second.lowest),
          .highest = std::max(first.highest, second.highest),
          .points = points};
}

}  // namespace

void Series::add(double step, double value) {
  last_ = value;
  if (!(step >= 0 && step < kLargest && std::abs(value) < kLargest)) {
    ++gaps_;
    return;
  }
  while (!empty() && stretches_.back().step > step) stretches_.pop_back();
  const Stretch point{step, value, value, value, 1};
  if (!empty() && stretches_.back().points < points_per_stretch_) {
    stretches_.back() = merge(stretches_.back(), point);
    return;
  }
  if (stretches_.size() == kMostStretches) {
    for (std::size_t i = 0; i < kMostStretches / 2; ++i) {
      stretches_[i] = merge(stretches_[2 * i], stretches_[2 * i + 1]);
    }
    stretches_.resize(kMostStretches / 2);
    points_per_stretch_ *= 2;
  }
  stretches_.push_back(point);
}

}  // namespace paceline::report
