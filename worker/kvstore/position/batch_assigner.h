#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "worker/kvstore/position/position.h"
#include "worker/kvstore/terms.h"

namespace paceline {

// One worker's part of a step.
struct Assignment {
  GlobalBatch batch;
  Ranges share;
};

// Says which samples a worker takes next, and works out at each regroup where the job stands.
// Sync workers all take every step, each its share. Async ones lease whole steps when they are
// free.
class Dealer {
 public:
  // A step below a limit that no other worker has, or none.
  using Lease = std::function<std::optional<std::uint64_t>(std::uint64_t limit)>;

  // Without `lease` it deals sync steps. Async workers meet after every `meet_every` steps, unless
  // that is zero. Nothing is dealt before the first `settle`.
  Dealer(const StepPlan& plan, Position start, Lease lease = {}, std::uint64_t meet_every = 0);

  // The position that steps are counted from, which is the same on all members. A worker that joins
  // starts from it, and then settles as they do.
  const Position& anchor() const { return anchor_; }

  // Where the job stood at the last regroup.
  const Position& settled() const { return settled_; }

  // In sync mode: where the job stands before that step of this epoch.
  Position before(std::uint64_t step) const { return anchor_.after(step - anchor_.step, plan_); }

  // None: there is no more for this worker, at least until it has finished what it holds. Sync
  // steps run on into the next epoch.
  std::optional<Assignment> deal() { return lease_ ? deal_lease() : deal_share(); }

  // Takes in a regroup. Returns false if the steps that were dealt and not begun are void.
  bool settle(const Terms& terms);

  // Once the job stands at the end of an epoch.
  void begin_next_epoch();

  // Deals again from the settled position. For sync mode; leases go back only at a regroup.
  void rewind() { ahead_ = settled_; }

 private:
  std::optional<Assignment> deal_share();
  std::optional<Assignment> deal_lease();
  void settle_debts(const Terms& terms);
  void settle_leases(const Terms& terms);

  StepPlan plan_;
  Lease lease_;
  std::uint64_t meet_every_;
  Position anchor_;
  Position settled_;
  int members_ = 0;
  int place_ = 0;
  Position ahead_;  // sync: of the next step to deal
};

}  // namespace paceline
