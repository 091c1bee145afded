#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "worker/kvstore/position/position.h"
#include "worker/kvstore/terms.h"

namespace paceline {

class Balancer;

// One worker's share of a step.
struct Assignment {
  GlobalBatch batch;
  Ranges share;
};

// Says which samples a worker takes next, and works out at each regroup where the job stands, so
// that an epoch uses every sample once whoever is lost or joins. Sync workers all take every step,
// each its share. Async ones lease whole steps when they are free. It does no I/O.
class BatchAssigner {
 public:
  // A step below a limit that no other worker has, or none. See KVStore::lease_below.
  using Lease = std::function<std::optional<std::uint64_t>(std::uint64_t limit)>;

  // Without `lease` it assigns sync steps. Async workers regroup after every `regroup_every` steps,
  // unless that is zero. Nothing is assigned before the first `on_regroup`.
  BatchAssigner(const StepPlan& plan, Position start, Lease lease = {},
                std::uint64_t regroup_every = 0);
  // For sync steps whose shares follow the workers' speeds. `balancer` outlives this.
  BatchAssigner(const StepPlan& plan, Position start, Balancer& balancer);

  // The position that steps are counted from, which is the same on all members. A joiner starts
  // from it, and then takes in the same regroup as they do.
  const Position& anchor() const { return anchor_; }

  // Where the job stood at the last regroup.
  const Position& position() const { return position_; }

  // In sync mode: where the job stands before that step of this epoch.
  Position before(std::uint64_t step) const { return anchor_.after(step - anchor_.step, plan_); }

  // None: there is no more for this worker, at least until it has finished what it holds. Sync
  // steps run on into the next epoch.
  std::optional<Assignment> next() { return lease_ ? next_lease() : next_share(); }

  // Returns false if the steps that were assigned and not begun are void.
  bool on_regroup(const Terms& terms);

  // Once the job stands at the end of an epoch.
  void begin_next_epoch();

  // Assigns again from position(). For sync mode; leases go back only at a regroup.
  void rewind() { ahead_ = position_; }

 private:
  std::optional<Assignment> next_share();
  std::optional<Assignment> next_lease();
  void reclaim_lost_shares(const Terms& terms);
  void reclaim_open_leases(const Terms& terms);

  StepPlan plan_;
  Lease lease_;
  std::uint64_t regroup_every_;
  Balancer* balancer_ = nullptr;  // null: shares are equal
  Position anchor_;
  Position position_;
  int members_ = 0;
  int place_ = 0;
  Position ahead_;  // sync: of the next step to assign
};

}  // namespace paceline
