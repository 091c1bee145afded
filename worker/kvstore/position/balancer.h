#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "worker/kvstore/position/loader_pace.h"
#include "worker/kvstore/position/position.h"
#include "worker/kvstore/position/share_policy.h"
#include "worker/kvstore/reports.h"
#include "worker/kvstore/terms.h"

namespace paceline {

// Shares, by the first step that has them.
using ShareRecord = std::map<std::uint64_t, Shares>;

// Lets the workers of a sync job agree on shares that follow their speeds. After each step they
// start a sum, in which each fills in its own time. Each gives the result to its own SharePolicy a
// fixed number of steps later, when it has long arrived and no loader has read that far. So a
// step's shares depend on nothing but those sums. It does no I/O.
class Balancer {
 public:
  // Starts a sum over the workers present. The result waits for it.
  using Sums = std::function<std::vector<double>()>;
  using StartSum = std::function<Sums(std::vector<double>)>;

  // When this worker times a step, it has asked for the shares of at most `lead` later ones.
  Balancer(int rank, std::uint64_t lead, const ShareLimits& limits, StartSum start_sum);

  // Holds for the shares that are not decided yet.
  void set_most(std::uint64_t samples) { limits_.most = samples; }

  // The next three are for a BatchAssigner.

  // Steps of `batch` samples follow, from number `step` on. Their numbers may have been used.
  void begin(std::uint64_t batch, std::uint64_t step);
  // Returns false if the steps that were assigned and not begun are void.
  bool on_regroup(const Terms& terms);
  // This worker's part. The first call after a change of membership waits for all workers.
  Ranges assign(const GlobalBatch& batch);

  // Of a step since the last regroup that has been assigned.
  Ranges part_of(const GlobalBatch& batch, int place) const;

  // All workers make the same calls, in order. `time` is that of the steps from `first` to `last`
  // together, which are several if gradients are accumulated.
  void time(std::uint64_t first, std::uint64_t last, const StepTime& time);

  // For the first worker, the shares of that step, unless it has had them last time.
  std::vector<WorkerShare> take_news(std::uint64_t step);

  // A joiner needs the others' record to work out what a lost worker owes. It is the latest part,
  // of a bounded size, and `adopt` follows `begin`.
  ShareRecord record() const;
  void adopt(ShareRecord record) { record_ = std::move(record); }

 private:
  struct Round {
    std::uint64_t step = 0;
    Shares shares;  // that it had
    Sums sums;
  };

  const Shares& shares_at(std::uint64_t step) const;
  void introduce();
  bool take_in_oldest();
  void take_in_all();

  int rank_;
  std::uint64_t lead_;
  ShareLimits limits_;
  StartSum start_sum_;
  LoaderPace loader_;

  std::uint64_t batch_ = 0;
  std::optional<std::uint64_t> generation_;
  int members_ = 1;
  int place_ = 0;
  std::uint64_t first_step_ = 0;  // since the last regroup
  StepCost own_cost_;             // under the membership before

  // From the introduction on.
  std::optional<SharePolicy> policy_;
  std::vector<int> ranks_;
  std::uint64_t lag_ = 0;  // from a step to the first that its times can change
  bool is_warm_ = false;
  std::deque<Round> rounds_;
  ShareRecord record_;
  std::uint64_t assigned_ = 0;  // the step after the furthest
  std::set<std::uint64_t> short_steps_;
  std::vector<WorkerShare> told_;
};

}  // namespace paceline
