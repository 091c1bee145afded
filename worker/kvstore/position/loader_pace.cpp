#include "worker/kvstore/position/loader_pace.h"

#include <algorithm>
#include <utility>

namespace paceline {
namespace {

constexpr double kShortestHalfLife = 100;  // steps
constexpr double kLongestHalfLife = 3200;

double without_others(const StepTime& time) { return time.whole - time.for_others; }

bool waits_for_input(const StepTime& time) { return time.for_input > 0.05 * without_others(time); }

}  // namespace

// Several processes deliver their batches in bursts, of which the window must hold three.
LoaderPace::LoaderPace(std::size_t lead)
    : window_(std::max<std::size_t>(3 * lead, 8)), half_life_(kShortestHalfLife) {}

bool LoaderPace::is_starved() const {
  double own = 0;
  double input = 0;
  for (const StepTime& time : recent_) {
    own += without_others(time);
    input += time.for_input;
  }
  return std::ranges::count_if(recent_, waits_for_input) >= 3 && input > 0.1 * own;
}

double LoaderPace::own_time(std::uint64_t samples, const StepTime& time) {
  if (std::exchange(samples_, samples) != samples) recent_.clear();
  const bool waits_steadily =
      waits_for_input(time) && !recent_.empty() && waits_for_input(recent_.back());
  recent_.push_back(time);
  if (recent_.size() > window_) recent_.pop_front();
  const double count = static_cast<double>(std::max<std::uint64_t>(samples, 1));
  double whole = 0;
  for (const StepTime& earlier : recent_) whole += earlier.whole;
  // The loader goes on while the worker waits for others.
  const double delivered = whole / static_cast<double>(recent_.size()) / count;

  if (is_starved()) {
    if (age_ > static_cast<double>(window_)) {
      const bool is_relapse = per_sample_ > 0 && age_ < 2 * half_life_;
      half_life_ = is_relapse ? std::min(2 * half_life_, kLongestHalfLife) : kShortestHalfLife;
    }
    age_ = 0;
    per_sample_ = delivered;
    if (waits_steadily) return without_others(time);
    return std::max(without_others(time) - time.for_input, per_sample_ * count);
  }
  ++age_;
  if (waits_steadily) return without_others(time);
  if (recent_.size() == window_) per_sample_ = std::min(per_sample_, delivered);
  const double remembered = per_sample_ / (1 + age_ * age_ / (half_life_ * half_life_));
  return std::max(without_others(time), remembered * count);
}

}  // namespace paceline
