#include "worker/kvstore/position/batch_assigner.h"

#include <algorithm>
#include <utility>

#include "worker/kvstore/position/balancer.h"

namespace paceline {

BatchAssigner::BatchAssigner(const StepPlan& plan, Position start, Lease lease,
                             std::uint64_t regroup_every)
    : plan_(plan),
      lease_(std::move(lease)),
      regroup_every_(regroup_every),
      anchor_(std::move(start)),
      position_(anchor_),
      ahead_(anchor_) {}

BatchAssigner::BatchAssigner(const StepPlan& plan, Position start, Balancer& balancer)
    : BatchAssigner(plan, std::move(start)) {
  balancer_ = &balancer;
  balancer.begin(plan.batch, anchor_.step);
}

std::optional<Assignment> BatchAssigner::next_share() {
  if (ahead_.ends_run(plan_)) return std::nullopt;
  if (ahead_.ends_epoch(plan_)) ahead_ = ahead_.next_epoch();
  const GlobalBatch batch = ahead_.batch(plan_);
  ahead_ = ahead_.after(1, plan_);
  if (balancer_ != nullptr) return Assignment{batch, balancer_->assign(batch)};
  return Assignment{batch, share_of(batch.positions, members_, place_)};
}

std::optional<Assignment> BatchAssigner::next_lease() {
  std::uint64_t limit =
      std::min(anchor_.step + anchor_.steps_left_in_epoch(plan_), anchor_.last_step(plan_));
  if (regroup_every_ > 0)
    limit = std::min(limit, (anchor_.step / regroup_every_ + 1) * regroup_every_);
  const std::optional<std::uint64_t> step = lease_(limit);
  if (!step) return std::nullopt;
  const GlobalBatch batch = before(*step).batch(plan_);
  return Assignment{batch, batch.positions};
}

bool BatchAssigner::on_regroup(const Terms& terms) {
  bool same = terms.lost.empty() && terms.members == members_ && terms.place == place_;
  members_ = terms.members;
  place_ = terms.place;
  if (lease_) {
    reclaim_open_leases(terms);
    return false;
  }
  reclaim_lost_shares(terms);
  if (balancer_ != nullptr) same = balancer_->on_regroup(terms) && same;
  if (!same) rewind();
  return same;
}

void BatchAssigner::reclaim_lost_shares(const Terms& terms) {
  position_ = before(terms.step);
  for (const Debt& debt : terms.lost) {
    for (std::uint64_t step = std::max(debt.first_step, anchor_.step); step < terms.step; ++step) {
      const GlobalBatch batch = before(step).batch(plan_);
      position_.owe(balancer_ != nullptr
                        ? balancer_->part_of(batch, debt.place)
                        : share_of(batch.positions, terms.members_before, debt.place));
    }
  }
  anchor_ = position_;
}

// The anchor stays while leases are open, so that their numbers keep their samples.
void BatchAssigner::reclaim_open_leases(const Terms& terms) {
  position_ = before(terms.next_lease);
  for (const std::uint64_t step : terms.open_leases) {
    position_.owe(before(step).batch(plan_).positions);
  }
  position_.step -= terms.open_leases.size();
  if (terms.open_leases.empty()) anchor_ = position_;
}

void BatchAssigner::begin_next_epoch() { anchor_ = position_ = position_.next_epoch(); }

}  // namespace paceline
