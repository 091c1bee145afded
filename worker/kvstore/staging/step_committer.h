#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "worker/kvstore/exchange/step_squares.h"
#include "worker/kvstore/staging/open_steps.h"
#include "worker/kvstore/staging/pipeline_call.h"
#include "worker/kvstore/staging/resident_keys.h"
#include "worker/kvstore/staging/resident_sums.h"
#include "worker/kvstore/staging/residuals.h"

namespace paceline {

// A whole step whose fate is not known yet.
struct PendingStep {
  WholeStep handle;
  std::vector<PipelineCallPtr> calls;
  std::size_t unheld = 0;  // branches
  std::optional<CommitOptions> commit;
  StepSquares squares;  // only for the pipeline's thread
  std::promise<bool> skipped;

  bool is_ready() const { return commit && unheld == 0; }
};

// Takes the whole steps of a Pipeline from their first push to their fate. A push in one goes
// through the pipeline's stages as far as `on_finished`, only to have its sum held. Then:
//
//   decide    once the step is committed and all its sums are held: finds its fate
//   release   sends that for one call, which the pipeline finishes like any other
//
// Calls are part of both, so it shares the pipeline's thread and its lock.
class StepCommitter {
 public:
  // What it needs of the pipeline.
  class Stages {
   public:
    static constexpr int kAtOnce = std::numeric_limits<int>::max();  // a priority

    virtual ~Stages() = default;
    // Runs `stage` on the pipeline's thread, unless the calls have been cancelled.
    virtual void post(int priority, std::function<void()> stage) = 0;
    // The same once `streams` have caught up, and at once if there are none.
    virtual void after(const BusyStreams& streams, int priority, std::function<void()> stage) = 0;
    virtual void update_resident(const PipelineCallPtr& call) = 0;
  };
  // The pipeline's parts, which outlive this.
  struct Parts {
    Stages* stages = nullptr;
    std::mutex* mutex = nullptr;
    TransferSender* sender = nullptr;
    Activity* activity = nullptr;
    Residuals* residuals = nullptr;
    ResidentKeys* resident = nullptr;
  };

  StepCommitter(const Parts& parts, DeviceLanes& lanes);
  StepCommitter(const StepCommitter&) = delete;
  StepCommitter& operator=(const StepCommitter&) = delete;

  // The next calls are made under the lock.

  // Sets the call's `step` if it is a push of one. Returns the step whose commit the call needs.
  // Throws as OpenSteps::admit does.
  std::optional<WholeStep> admit(const PipelineCallPtr& call,
                                 const std::optional<WholeStep>& named);
  // Throws as OpenSteps::claim does.
  Ticket commit(const WholeStep& step, const CommitOptions& options);
  // Unless the store's own step is by now another than `expected`.
  void commit_own(const WholeStep::State* expected = nullptr);
  bool has_open_named_steps() const { return !open_steps_.named().empty(); }
  void discard_open_named_steps();
  // The sums of one branch of a call are held.
  void note_held(const std::shared_ptr<PendingStep>& step);
  void cancel(const std::exception_ptr& failure);
  // Once no stage can run. Steps and their calls would otherwise keep each other for ever.
  void drop_calls();

  // The next are made without the lock, on the pipeline's thread, for a call that has a `step`.

  // Before its exchanged keys are gathered.
  void prepare_exchange(PipelineCall& call) const;
  // Keeps the group's pushes, and returns their first round.
  static std::vector<Transfer> hold(PipelineCall::Group& group, std::vector<Transfer> pushes);
  void hold_resident(const PipelineCallPtr& call);

  // Without the lock, and before this is destroyed. Tickets commit nothing after it.
  void detach_tickets();

 private:
  using StepPtr = std::shared_ptr<PendingStep>;
  // How a ticket reaches this, which it may outlive.
  struct Reach {
    std::mutex mutex;
    StepCommitter* committer = nullptr;
  };

  // These two are called under the lock.
  const StepPtr& step_of(const WholeStep& handle);
  PendingStep& close(const WholeStep& handle, const CommitOptions& options);

  void decide(const StepPtr& step);
  void release(const PipelineCallPtr& call, const StepFate& fate) const;

  Parts parts_;
  std::shared_ptr<Reach> reach_ = std::make_shared<Reach>();
  OpenSteps open_steps_;
  std::map<const WholeStep::State*, StepPtr> steps_;  // until they are decided
  ResidentSums resident_sums_;
};

// Throws UsageError for a limit or a factor that makes no sense.
void validate(const CommitOptions& options);

}  // namespace paceline
