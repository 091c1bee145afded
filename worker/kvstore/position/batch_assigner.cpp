#include "worker/kvstore/position/batch_assigner.h"

#include <algorithm>
#include <utility>

namespace paceline {

Dealer::Dealer(const StepPlan& plan, Position start, Lease lease, std::uint64_t meet_every)
    : plan_(plan),
      lease_(std::move(lease)),
      meet_every_(meet_every),
      anchor_(std::move(start)),
      settled_(anchor_),
      ahead_(anchor_) {}

std::optional<Assignment> Dealer::deal_share() {
  if (ahead_.ends_run(plan_)) return std::nullopt;
  if (ahead_.ends_epoch(plan_)) ahead_ = ahead_.next_epoch();
  const GlobalBatch batch = ahead_.batch(plan_);
  ahead_ = ahead_.after(1, plan_);
  return Assignment{batch, share_of(batch.positions, members_, place_)};
}

std::optional<Assignment> Dealer::deal_lease() {
  std::uint64_t limit =
      std::min(anchor_.step + anchor_.steps_left_in_epoch(plan_), anchor_.last_step(plan_));
  if (meet_every_ > 0) limit = std::min(limit, (anchor_.step / meet_every_ + 1) * meet_every_);
  const std::optional<std::uint64_t> step = lease_(limit);
  if (!step) return std::nullopt;
  const GlobalBatch batch = before(*step).batch(plan_);
  return Assignment{batch, batch.positions};
}

bool Dealer::settle(const Terms& terms) {
  const bool same = terms.lost.empty() && terms.members == members_ && terms.place == place_;
  members_ = terms.members;
  place_ = terms.place;
  if (lease_) {
    settle_leases(terms);
    return false;
  }
  settle_debts(terms);
  if (!same) rewind();
  return same;
}

void Dealer::settle_debts(const Terms& terms) {
  settled_ = before(terms.step);
  for (const Debt& debt : terms.lost) {
    for (std::uint64_t step = std::max(debt.first_step, anchor_.step); step < terms.step; ++step) {
      settled_.owe(share_of(before(step).batch(plan_).positions, terms.members_before, debt.place));
    }
  }
  anchor_ = settled_;
}

// The anchor stays while leases are open, so that their numbers keep their samples.
void Dealer::settle_leases(const Terms& terms) {
  settled_ = before(terms.next_lease);
  for (const std::uint64_t step : terms.open_leases) {
    settled_.owe(before(step).batch(plan_).positions);
  }
  settled_.step -= terms.open_leases.size();
  if (terms.open_leases.empty()) anchor_ = settled_;
}

void Dealer::begin_next_epoch() { anchor_ = settled_ = settled_.next_epoch(); }

}  // namespace paceline
