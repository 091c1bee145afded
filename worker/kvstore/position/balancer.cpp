#include "worker/kvstore/position/balancer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

// A sum is started after a step, so by the end of the next but one every worker has started it.
constexpr std::uint64_t kStepsToArrive = 2;
constexpr std::size_t kMostRecordedShares = 16384;

// Each worker's slots in the two kinds of sum. Those of a worker that is lost stay zero.
enum Introduction : std::size_t { kRank, kLead, kLeast, kMost, kGrain, kFixed, kPerSample, kFacts };
enum Measurement : std::size_t { kSeconds, kSamplesTaken, kRoom, kMeasures };

std::uint64_t count_of(double value) { return static_cast<std::uint64_t>(value); }

}  // namespace

Balancer::Balancer(int rank, std::uint64_t lead, const ShareLimits& limits, StartSum start_sum)
    : rank_(rank), lead_(lead), limits_(limits), start_sum_(std::move(start_sum)), loader_(lead) {}

// Workers that read further ahead have taken in more sums, until all have taken in every one.
void Balancer::begin(std::uint64_t batch, std::uint64_t step) {
  take_in_all();
  if (std::exchange(batch_, batch) != batch) policy_.reset();
  first_step_ = assigned_ = step;
  short_steps_.clear();
  record_.clear();
  if (policy_) record_[step] = policy_->shares();
}

bool Balancer::on_regroup(const Terms& terms) {
  const bool same = terms.lost.empty() && terms.members == members_ && terms.place == place_;
  if (std::exchange(generation_, terms.generation) != terms.generation || !same) {
    take_in_all();
    policy_.reset();
    members_ = terms.members;
    place_ = terms.place;
    begin(batch_, terms.step);
    return false;
  }
  first_step_ = terms.step;
  if (const auto later = record_.upper_bound(terms.step); later != record_.begin()) {
    record_.erase(record_.begin(), std::prev(later));
  }
  return true;
}

Ranges Balancer::assign(const GlobalBatch& batch) {
  if (!policy_) introduce();
  while (!rounds_.empty() && rounds_.front().step + lag_ <= batch.step) {
    const std::uint64_t from = rounds_.front().step + lag_;
    if (take_in_oldest()) record_[from] = policy_->shares();
  }
  assigned_ = std::max(assigned_, batch.step + 1);
  if (size_of(batch.positions) < batch_) short_steps_.insert(batch.step);
  return part_of(batch, place_);
}

Ranges Balancer::part_of(const GlobalBatch& batch, int place) const {
  return share_of(batch.positions, shares_at(batch.step), place);
}

const Shares& Balancer::shares_at(std::uint64_t step) const {
  const auto later = record_.upper_bound(step);
  if (later == record_.begin()) {
    fail("this worker cannot join now: it does not know how step {} was divided", step);
  }
  return std::prev(later)->second;
}

void Balancer::introduce() {
  std::vector<double> facts(members_ * kFacts);
  const std::span own = std::span(facts).subspan(place_ * kFacts, kFacts);
  own[kRank] = rank_ + 1;
  own[kLead] = static_cast<double>(lead_);
  own[kLeast] = static_cast<double>(limits_.least);
  own[kMost] = static_cast<double>(limits_.most);
  own[kGrain] = static_cast<double>(limits_.grain);
  own[kFixed] = own_cost_.fixed;
  own[kPerSample] = own_cost_.per_sample;
  facts = start_sum_(std::move(facts))();

  std::vector<SharePolicy::Worker> workers;
  ranks_.clear();
  lag_ = 0;
  for (std::size_t at = 0; at < facts.size(); at += kFacts) {
    const std::span other = std::span(facts).subspan(at, kFacts);
    ranks_.push_back(static_cast<int>(other[kRank]) - 1);
    lag_ = std::max(lag_, count_of(other[kLead]) + kStepsToArrive);
    workers.push_back({{count_of(other[kLeast]), count_of(other[kMost]),
                        std::max<std::uint64_t>(count_of(other[kGrain]), 1)},
                       {other[kFixed], other[kPerSample]}});
  }
  record_ = {{first_step_, policy_.emplace(batch_, std::move(workers)).shares()}};
  is_warm_ = false;
  told_.clear();
}

void Balancer::time(std::uint64_t first, std::uint64_t last, const StepTime& time) {
  invariant(policy_ && assigned_ <= last + lag_, "a step is timed before its times are needed");
  const Shares& shares = shares_at(last);
  const bool is_short = short_steps_.lower_bound(first) != short_steps_.upper_bound(last);
  short_steps_.erase(short_steps_.begin(), short_steps_.upper_bound(last));
  // The first step of a membership has the costs of starting.
  if (!std::exchange(is_warm_, true) || is_short || members_ == 1) return;
  if (first < first_step_ || shares_at(first) != shares) return;

  const auto steps = static_cast<double>(last - first + 1);
  const StepTime mean{time.whole / steps, time.for_others / steps, time.for_input / steps};
  std::vector<double> measures(members_ * kMeasures);
  const std::span own = std::span(measures).subspan(place_ * kMeasures, kMeasures);
  own[kSeconds] = std::max(loader_.own_time(shares[place_], mean), 1e-9);
  own[kSamplesTaken] = static_cast<double>(shares[place_]);
  own[kRoom] = static_cast<double>(limits_.most);
  rounds_.push_back({last, shares, start_sum_(std::move(measures))});
}

bool Balancer::take_in_oldest() {
  const std::vector<double> measures = rounds_.front().sums();
  const Round round = std::move(rounds_.front());
  rounds_.pop_front();
  std::vector<SharePolicy::Timing> timings;
  for (std::size_t place = 0; place < round.shares.size(); ++place) {
    const std::span other = std::span(measures).subspan(place * kMeasures, kMeasures);
    invariant(other[kSeconds] == 0 || count_of(other[kSamplesTaken]) == round.shares[place],
              "all workers divide a step alike");
    timings.push_back({round.shares[place], other[kSeconds], count_of(other[kRoom])});
  }
  const bool has_changed = policy_->observe(timings);
  own_cost_ = policy_->cost(place_);
  return has_changed;
}

void Balancer::take_in_all() {
  while (!rounds_.empty()) take_in_oldest();
}

std::vector<WorkerShare> Balancer::take_news(std::uint64_t step) {
  if (place_ != 0 || !policy_) return {};
  const Shares& shares = shares_at(step);
  std::vector<WorkerShare> news;
  for (std::size_t place = 0; place < shares.size(); ++place) {
    if (ranks_[place] < 0) continue;
    const bool is_capped = shares[place] >= policy_->limits(place).most && members_ > 1;
    news.push_back({ranks_[place], shares[place], is_capped});
  }
  return std::exchange(told_, news) == news ? std::vector<WorkerShare>() : news;
}

ShareRecord Balancer::record() const {
  const std::size_t kept = std::min(record_.size(), kMostRecordedShares / members_ + 1);
  return {std::prev(record_.end(), static_cast<std::ptrdiff_t>(kept)), record_.end()};
}

}  // namespace paceline
