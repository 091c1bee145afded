#include "worker/kvstore/position/worker_pace.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace paceline {
namespace {

constexpr std::size_t kRememberedSteps = 64;
// Only the steps next to a change of share tell the fixed cost, as the speed may change too.
constexpr std::size_t kAdjoiningSteps = 8;
constexpr std::size_t kMostPatience = kRememberedSteps / 2;
constexpr std::size_t kBriefSteps = 20;
constexpr std::size_t kCalmSteps = 512;

// Shares that differ by less than this part count as one.
constexpr double kLikeShare = 0.1;
// Taking too much of a step for fixed would overshoot, and too little only takes another change.
constexpr double kMostOverhead = 4;  // times the share

}  // namespace

double median_of(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return *middle;
}

bool WorkerPace::add(std::uint64_t samples, double seconds, double noise) {
  const Step step{static_cast<double>(samples), seconds};
  if (!recent_.empty()) {
    const double share = recent_.front().samples;
    if (std::abs(step.samples - share) > kLikeShare * share) {
      begin_share(step.samples > share);
    } else {
      const double ratio = pace_of(step) / pace_of(recent_.back());
      jumps_.push_back(std::max(ratio, 1 / ratio) - 1);
      if (jumps_.size() > kRememberedSteps) jumps_.pop_front();
    }
  }
  recent_.push_back(step);
  if (recent_.size() > kRememberedSteps) recent_.pop_front();
  if (++calm_steps_ % kCalmSteps == 0) patience_ = std::max(patience_ / 2, kLeastPatience);
  if (has_new_speed(noise)) {
    keep_latest();
    return true;
  }
  if (earlier_ && is_known() && recent_.size() <= kAdjoiningSteps) fit_overhead(noise);
  return false;
}

void WorkerPace::reconsider(double noise) {
  if (recent_.size() < patience_ + kFewestSteps) return;
  const std::size_t older = recent_.size() - patience_;
  const double ratio = median_pace(older, recent_.size()) / median_pace(0, older);
  if (std::max(ratio, 1 / ratio) > 1 + margin_of(patience_, noise) / 3) keep_latest();
}

StepCost WorkerPace::cost() const {
  const double pace = median_pace(0, recent_.size());
  return {pace * overhead_, pace};
}

// The median of the difference between two normal values is about their deviation.
double WorkerPace::noise() const {
  constexpr double kLeastNoise = 0.002;
  if (jumps_.empty()) return kLeastNoise;
  return std::max(median_of({jumps_.begin(), jumps_.end()}), kLeastNoise);
}

double WorkerPace::median_pace(std::size_t begin, std::size_t end) const {
  std::vector<double> paces;
  paces.reserve(end - begin);
  for (std::size_t i = begin; i < end; ++i) paces.push_back(pace_of(recent_[i]));
  return median_of(std::move(paces));
}

// Every step asks again, so it takes four standard errors, and more while the noise is itself a
// guess. The standard error of a median is 1.25 times that of a mean.
double WorkerPace::margin_of(std::size_t steps, double noise) const {
  const double errors = 4 + 8 / static_cast<double>(jumps_.size() + 1);
  return errors * 1.25 * noise / std::sqrt(static_cast<double>(steps));
}

void WorkerPace::begin_share(bool grows) {
  // A speed that lasted so briefly was gone by the time that the shares had followed it.
  if (std::exchange(has_grown_, grows) == !grows && calm_steps_ < kBriefSteps + patience_) {
    patience_ = std::min(2 * patience_, kMostPatience);
  }
  calm_steps_ = 0;
  earlier_.reset();
  if (is_known()) {
    const std::size_t steps = std::min(recent_.size(), kAdjoiningSteps);
    const double samples = recent_.back().samples;
    const double pace = median_pace(recent_.size() - steps, recent_.size());
    earlier_ = {{samples, pace * (samples + overhead_)}, steps};
  }
  recent_.clear();
}

// Two shares give a line. The overhead moves only as far as their times leave no doubt.
void WorkerPace::fit_overhead(double noise) {
  const double samples = recent_.back().samples;
  Step larger{samples, median_pace(0, recent_.size()) * (samples + overhead_)};
  Step smaller = earlier_->typical;
  if (larger.samples < smaller.samples) std::swap(larger, smaller);
  const double most = kMostOverhead * larger.samples;
  const auto overhead_at = [&](double ratio) {
    if (ratio <= 1) return most;
    return std::clamp((larger.samples - ratio * smaller.samples) / (ratio - 1), 0.0, most);
  };
  const double doubt = 1 + margin_of(std::min(recent_.size(), earlier_->steps), noise) / 2;
  const double ratio = larger.seconds / smaller.seconds;
  overhead_ = std::min(std::max(overhead_, overhead_at(ratio * doubt)), overhead_at(ratio / doubt));
}

bool WorkerPace::has_new_speed(double noise) const {
  if (recent_.size() < patience_ + kFewestSteps) return false;
  const std::size_t older = recent_.size() - patience_;
  const double usual = median_pace(0, older);
  const double factor = 1 + std::max(3 * noise, 0.03);
  const auto latest = recent_.end() - static_cast<std::ptrdiff_t>(patience_);
  const auto is_slower = [&](const Step& step) { return pace_of(step) > usual * factor; };
  const auto is_faster = [&](const Step& step) { return pace_of(step) < usual / factor; };
  return std::all_of(latest, recent_.end(), is_slower) ||
         std::all_of(latest, recent_.end(), is_faster);
}

void WorkerPace::keep_latest() {
  recent_.erase(recent_.begin(), recent_.end() - static_cast<std::ptrdiff_t>(patience_));
  earlier_.reset();
}

}  // namespace paceline
