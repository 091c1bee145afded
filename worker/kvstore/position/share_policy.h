#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/kvstore/position/worker_pace.h"

namespace paceline {

// The samples that each worker takes of a whole batch, by place.
using Shares = std::vector<std::uint64_t>;

// What one worker can take.
struct ShareLimits {
  std::uint64_t least = 1;
  std::uint64_t most = 1;
  std::uint64_t grain = 1;  // its devices; a share takes as long as the next multiple of this
};

// Divides a batch so that the slowest worker is done as early as can be. Shares change only if that
// gains more than the noise in the times could explain. It is pure: the same calls give the same
// shares on every worker.
class SharePolicy {
 public:
  struct Worker {
    ShareLimits limits;
    StepCost cost;  // as known from before, if at all
  };
  struct Timing {
    std::uint64_t samples = 0;
    double seconds = 0;      // zero: the worker has told nothing
    std::uint64_t most = 0;  // its limit from now on
  };

  // If the limits cannot hold the batch, those with room for an equal share give way, or else all.
  SharePolicy(std::uint64_t batch, std::vector<Worker> workers);

  // Takes in one step of every worker, which may have had earlier shares. Returns whether the
  // shares have changed.
  bool observe(std::span<const Timing> timings);

  const Shares& shares() const { return shares_; }
  const ShareLimits& limits(std::size_t place) const { return workers_[place].limits; }
  // Unknown until some worker's has been measured.
  StepCost cost(std::size_t place) const { return has_costs_ ? workers_[place].cost : StepCost(); }

 private:
  std::uint64_t even_share() const { return (batch_ + workers_.size() - 1) / workers_.size(); }
  std::vector<ShareLimits> limits_in_force() const;
  double time_of(std::size_t place, const StepCost& cost, std::uint64_t samples) const;
  std::vector<double> noises() const;
  void pool_costs(std::span<const StepCost> measured, std::span<const double> margins);
  Shares best_shares() const;
  bool is_worth(const Shares& shares, std::span<const StepCost> measured,
                std::span<const double> margins) const;

  std::uint64_t batch_;
  std::vector<Worker> workers_;
  bool has_costs_ = false;
  std::vector<WorkerPace> paces_;
  Shares shares_;
};

}  // namespace paceline
