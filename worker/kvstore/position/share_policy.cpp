#include "worker/kvstore/position/share_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

// Shares change to shorten the step by this factor.
constexpr double kLeastGain = 1.015;
// In a large job one idle worker costs less than that, so they also change to give one so many
// times its share.
constexpr double kLargeGrowth = 1.25;

std::uint64_t rounded_up(std::uint64_t samples, std::uint64_t grain) {
  return (samples + grain - 1) / grain * grain;
}

std::uint64_t sum_of(const Shares& shares) {
  return std::accumulate(shares.begin(), shares.end(), std::uint64_t{0});
}

}  // namespace

SharePolicy::SharePolicy(std::uint64_t batch, std::vector<Worker> workers)
    : batch_(batch),
      workers_(std::move(workers)),
      paces_(workers_.size()),
      shares_(workers_.size()) {
  invariant(batch_ > 0 && !workers_.empty(), "shares need a batch and workers");
  std::vector<StepCost> known;
  for (const Worker& worker : workers_) {
    invariant(worker.limits.grain > 0, "a worker has a device");
    if (worker.cost.per_sample > 0) known.push_back(worker.cost);
  }
  // A newcomer is taken for a typical worker.
  std::ranges::stable_sort(known, {}, [&](const StepCost& cost) { return cost.of(even_share()); });
  has_costs_ = !known.empty();
  const StepCost typical = has_costs_ ? known[known.size() / 2] : StepCost{.per_sample = 1};
  for (Worker& worker : workers_) {
    if (worker.cost.per_sample <= 0) worker.cost = typical;
  }
  shares_ = best_shares();
}

bool SharePolicy::observe(std::span<const Timing> timings) {
  invariant(timings.size() == workers_.size(), "each worker has a timing");
  std::vector<double> noise = noises();
  bool has_new_speed = false;
  for (std::size_t place = 0; place < timings.size(); ++place) {
    const auto& [samples, seconds, most] = timings[place];
    if (!(seconds > 0) || !std::isfinite(seconds)) continue;
    ShareLimits& limits = workers_[place].limits;
    limits.most = most;
    has_new_speed |= paces_[place].add(
        rounded_up(std::max<std::uint64_t>(samples, 1), limits.grain), seconds, noise[place]);
  }
  for (std::size_t place = 0; has_new_speed && place < paces_.size(); ++place) {
    paces_[place].reconsider(noise[place]);
  }
  bool is_over_limit = false;
  const std::vector<ShareLimits> limits = limits_in_force();
  for (std::size_t place = 0; place < limits.size(); ++place) {
    is_over_limit = is_over_limit || shares_[place] > limits[place].most;
  }
  const bool are_known = std::ranges::all_of(paces_, &WorkerPace::is_known);
  if (!are_known && !is_over_limit) return false;

  std::vector<StepCost> measured;
  std::vector<double> margins;
  if (are_known) {
    noise = noises();
    for (std::size_t place = 0; place < paces_.size(); ++place) {
      measured.push_back(paces_[place].cost());
      margins.push_back(paces_[place].margin(noise[place]));
    }
    pool_costs(measured, margins);
    has_costs_ = true;
  }
  Shares best = best_shares();
  if (!is_over_limit && !is_worth(best, measured, margins)) return false;
  shares_ = std::move(best);
  return true;
}

std::vector<ShareLimits> SharePolicy::limits_in_force() const {
  std::vector<ShareLimits> all;
  std::uint64_t least = 0;
  std::uint64_t most = 0;
  for (const Worker& worker : workers_) {
    ShareLimits& limits = all.emplace_back(worker.limits);
    limits.most = std::min(limits.most, batch_);
    limits.least = std::min(limits.least, limits.most);
    least += limits.least;
    most += limits.most;
  }
  if (least > batch_) {
    for (ShareLimits& limits : all) limits.least = std::min(limits.least, batch_ / all.size());
  }
  if (most >= batch_) return all;
  const auto is_roomy = [&](const ShareLimits& limits) { return limits.most >= even_share(); };
  const auto roomy = static_cast<std::uint64_t>(std::ranges::count_if(all, is_roomy));
  std::uint64_t rest = batch_;
  for (const ShareLimits& limits : all) rest -= is_roomy(limits) ? 0 : limits.most;
  const std::uint64_t raised = roomy > 0 ? (rest + roomy - 1) / roomy : even_share();
  for (ShareLimits& limits : all) {
    if (roomy == 0 || is_roomy(limits)) limits.most = std::max(limits.most, raised);
  }
  return all;
}

double SharePolicy::time_of(std::size_t place, const StepCost& cost, std::uint64_t samples) const {
  return cost.of(rounded_up(samples, workers_[place].limits.grain));
}

// A few steps may well be alike by chance, so no worker counts as calmer than the typical one.
std::vector<double> SharePolicy::noises() const {
  std::vector<double> noise;
  for (const WorkerPace& pace : paces_) noise.push_back(pace.noise());
  const double typical = median_of(noise);
  for (double& own : noise) own = std::max(own, typical);
  return noise;
}

// Workers whose times cannot be told apart get one cost, and so equal shares.
void SharePolicy::pool_costs(std::span<const StepCost> measured, std::span<const double> margins) {
  const std::uint64_t even = even_share();
  std::vector<std::size_t> order(workers_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t place) { return measured[place].of(even); });
  const auto are_alike = [&](std::size_t one, std::size_t other) {
    const double factor = 1 + std::max(margins[one], margins[other]);
    const auto agree_at = [&](std::uint64_t samples) {
      const double ratio = measured[one].of(samples + 1) / measured[other].of(samples + 1);
      return ratio < factor && 1 / ratio < factor;
    };
    return agree_at(shares_[one]) && agree_at(shares_[other]);
  };
  for (auto first = order.begin(); first != order.end();) {
    const auto end = std::find_if_not(first + 1, order.end(),
                                      [&](std::size_t place) { return are_alike(*first, place); });
    const StepCost& middle = measured[first[(end - first) / 2]];
    for (; first != end; ++first) workers_[*first].cost = middle;
  }
}

Shares SharePolicy::best_shares() const {
  const std::vector<ShareLimits> limits = limits_in_force();
  const auto shares_within = [&](double seconds) {
    Shares shares;
    for (std::size_t place = 0; place < limits.size(); ++place) {
      const auto& [least, most, grain] = limits[place];
      const StepCost& cost = workers_[place].cost;
      const double room = std::clamp((seconds - cost.fixed) / cost.per_sample, 0.0,
                                     static_cast<double>(rounded_up(most, grain)));
      shares.push_back(std::clamp(static_cast<std::uint64_t>(room) / grain * grain, least, most));
    }
    return shares;
  };
  double too_short = 0;
  double enough = 0;
  for (std::size_t place = 0; place < limits.size(); ++place) {
    enough = std::max(enough, 2 * time_of(place, workers_[place].cost, limits[place].most));
  }
  for (int halving = 0; halving < 48; ++halving) {
    const double middle = (too_short + enough) / 2;
    (sum_of(shares_within(middle)) < batch_ ? too_short : enough) = middle;
  }
  // The last few samples would cost each of several workers the same. Those that have them now
  // keep them.
  Shares shares = shares_within(too_short);
  const Shares most = shares_within(enough);
  std::uint64_t left = batch_ - sum_of(shares);
  for (const bool keeps : {true, false}) {
    for (std::size_t place = 0; place < shares.size(); ++place) {
      const std::uint64_t wanted =
          keeps ? std::clamp(shares_[place], shares[place], most[place]) : most[place];
      const std::uint64_t more = std::min(wanted - shares[place], left);
      shares[place] += more;
      left -= more;
    }
  }
  return shares;
}

bool SharePolicy::is_worth(const Shares& shares, std::span<const StepCost> measured,
                           std::span<const double> margins) const {
  double step = 0;
  for (std::size_t place = 0; place < shares.size(); ++place) {
    step = std::max(step, time_of(place, workers_[place].cost, shares[place]));
  }
  for (std::size_t place = 0; place < shares.size(); ++place) {
    const std::uint64_t now = shares_[place];
    const double time = time_of(place, measured[place], now);
    const double doubt = 1 + margins[place];
    const bool holds_up = shares[place] < now && time / doubt > step * kLeastGain;
    const bool idles =
        shares[place] >= now + 2 * workers_[place].limits.grain &&
        static_cast<double>(shares[place]) > kLargeGrowth * static_cast<double>(now) &&
        time * doubt * kLargeGrowth < step;
    if (holds_up || idles) return true;
  }
  return false;
}

}  // namespace paceline
