#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "scheduler/job/job_config.h"
#include "scheduler/job/regrouping.h"

namespace paceline {

enum class JobPhase : std::uint8_t { kGathering, kRunning, kFinishing, kSucceeded, kFailed };

// How a job ends, as far as that is known.
struct JobOutcome {
  std::string error;
  // A member failed or vanished, so that it knows the cause better than the scheduler does.
  bool member_at_fault = false;
  std::string silent_peer;  // the connection of the member whose silence ended the job
  int stop_signal = 0;      // that asked for the end
  bool save_model = false;
};

// Decides when a job ends, and tells the members. A job finishes when its workers have left, stops
// after a last checkpoint on a signal or for lack of workers or memory, and fails at once on an
// error. A program that takes no such checkpoint may save by itself on a signal, and so keeps its
// store until it ends. The arguments outlive it, and `now` is the job's time awake.
class Shutdown {
 public:
  Shutdown(const JobConfig& config, Roster& roster, Outbox& outbox, Regrouping& regrouping)
      : config_(config), roster_(roster), outbox_(outbox), regrouping_(regrouping) {}

  JobPhase phase() const {
    return ending_.value_or(roster_.started() ? JobPhase::kRunning : JobPhase::kGathering);
  }
  bool ended() const { return ending_ && ending_ != JobPhase::kFinishing; }
  // Whether the job is to end after its next checkpoint.
  bool stopping() const { return !stop_cause_.empty(); }
  // Whether it has been interrupted, and ends as soon as its workers have.
  bool draining() const { return draining_; }
  // Whether it is on its way to an end of any kind.
  bool begun() const { return ending_ || stopping() || draining_ || !first_to_leave_.empty(); }
  bool can_regroup() const { return can_regroup_; }
  bool short_of_workers() const { return short_since_.has_value(); }
  // Whether it may go on without a worker, as far as is known of its program.
  bool is_elastic() const { return may_lose_workers() && (can_regroup_ || !exchanged_); }
  const JobOutcome& outcome() const { return outcome_; }

  // Failing. `fault` tells the launcher who is to blame.
  void abort(const std::string& error, std::optional<JobNews> fault = std::nullopt);
  // From now on a failure dismisses only the members at fault, until `release_members`.
  void hold_members_on_failure(bool hold) { holds_on_failure_ = hold; }
  bool holds_members() const { return holds_members_; }
  void release(Member& member) { dismiss(member, outcome_.error); }
  void release_members();
  // Ends the job and returns false, unless it can go on without the member. `event` tells the loss.
  bool survives_loss(const Member& member, JobNews::Kind kind, const std::string& event);
  // Likewise for an error that the member reports. If the job goes on, the member is to be lost.
  bool survives_failure(const Member& member, const wire::Failure& failure, Seconds now);
  void check_deadlines(Seconds now);

  // Only a regroup tells a program of a loss. So the job fails if the workers exchange before they
  // have shown that they regroup, or finish with pushes that no regroup has followed.
  void on_exchange();
  void on_ability_to_regroup(Seconds now);

  // Before the start.
  void on_worker_exit(int rank) { exited_.insert(rank); }
  // Ends a job that cannot start any more, because a worker's command has ended.
  void check_exited_workers();

  // Stopping. Until the workers' program is known to regroup, a signal is for it to deal with,
  // unless a worker `has_asked` for the stop and only waits for it.
  void interrupt(int signal, Seconds now, bool has_asked);
  // After a last checkpoint, if the program can take one, and otherwise at once.
  void request_stop(int signal, Seconds now);
  // Likewise for a `cause` that ends a running job with an error, and with no limit on the time.
  void stop_after_checkpoint(const std::string& cause, Seconds now);
  // Whether a complete regroup may end. With too few workers it may not, until the job stops.
  bool may_regroup(bool has_joiners, Seconds now);
  void regrouped();

  // Finishing.
  // The servers then keep their weights.
  void expect_model_from_worker() { model_from_worker_ = true; }
  void on_leave(Member& worker, const wire::Leave& leave);
  // For a worker that has failed or vanished while the job drains, before its on_leave.
  void dismiss_interrupted(Member& worker);
  // Answers on_leave. Throws Error if others wait at a barrier for a worker that has left.
  void dismiss_leavers(bool barrier_open);
  // Returns the order for the shards, if the job now finishes.
  std::optional<wire::Finish> finish_if_all_left();
  void on_shard_report(Member& server, bool all_reported);

 private:
  bool may_lose_workers() const { return config_.min_workers > 0 && phase() == JobPhase::kRunning; }
  void abort_without_regroup(JobNews::Kind kind);
  bool can_spare(const Member& member, const wire::Failure& failure, Seconds now) const;
  void check_start(Seconds now);
  void complete_stop();
  void dismiss(Member& member, const std::string& error);

  const JobConfig& config_;
  Roster& roster_;
  Outbox& outbox_;
  Regrouping& regrouping_;
  std::optional<JobPhase> ending_;
  JobOutcome outcome_;
  bool holds_on_failure_ = false;
  bool holds_members_ = false;

  std::set<int> exited_;  // workers
  Seconds reminded_{0};   // of those that have not joined

  std::vector<MemberId> losses_;  // since the last regroup
  std::string first_loss_;        // of those, in words
  bool exchanged_ = false;        // likewise since the last regroup
  std::optional<Seconds> short_since_;
  bool too_few_ = false;

  bool can_regroup_ = false;
  bool draining_ = false;
  std::string stop_cause_;
  Seconds stop_requested_{0};
  bool stop_ordered_ = false;

  std::string first_to_leave_;
  std::vector<Member*> leavers_;  // not yet answered
  bool model_from_worker_ = false;
};

}  // namespace paceline
