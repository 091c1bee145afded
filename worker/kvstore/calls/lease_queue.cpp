#include "worker/kvstore/calls/lease_queue.h"

#include <algorithm>
#include <utility>

namespace paceline {

std::optional<std::uint64_t> LeaseQueue::take(std::uint64_t limit) {
  constexpr int kDeepest = 256;
  const std::lock_guard lock(mutex_);
  ask_ahead(limit);
  const bool late = !job_->status().has_answer(wire::ToMember::kLease);
  const wire::Lease lease = next_answer();
  // The first answers are late however many are asked for.
  taken_ = std::min(taken_, kDeepest) + 1;
  if (late && !lease.none() && taken_ > depth_) {
    depth_ = std::min(2 * depth_, kDeepest);
    taken_ = 0;
  }
  ask_ahead(limit);
  return lease.none() ? std::nullopt : std::optional(lease.number());
}

void LeaseQueue::forget() {
  const std::lock_guard lock(mutex_);
  while (asked_ > 0) next_answer();
  taken_ = 0;
}

void LeaseQueue::ask_ahead(std::uint64_t limit) {
  for (; asked_ < depth_; ++asked_) {
    wire::ToScheduler message;
    message.mutable_lease_request()->set_limit(limit);
    job_->tell(std::move(message));
  }
}

wire::Lease LeaseQueue::next_answer() {
  --asked_;
  return job_->guarded([&] {
    const auto waiting = job_->accounts()->wait(Wait::kExchange);
    wire::Activity::Call call;
    call.set_kind(wire::Activity::Call::SCHEDULER);
    const Activity::Question question(job_->accounts()->activity(), call);
    return job_->status().await_answer(wire::ToMember::kLease).lease();
  });
}

}  // namespace paceline
