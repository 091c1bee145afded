#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/program/job_news.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "scheduler/job/barrier.h"
#include "scheduler/job/checkpoint_hooks.h"
#include "scheduler/job/effects.h"
#include "scheduler/job/faults.h"
#include "scheduler/job/job_observer.h"
#include "scheduler/job/leases.h"
#include "scheduler/job/regrouping.h"
#include "scheduler/job/roster.h"
#include "scheduler/job/staleness_gate.h"

namespace paceline {

struct JobConfig {
  int workers = 1;
  int servers = 1;
  std::optional<wire::Mode> mode;  // none: the workers'
  Seconds timeout{30};             // how long a member may be silent
  Seconds start_timeout{300};      // how long members have to join
  std::uint64_t id = 1;            // tells this job's messages from another's; not zero
  bool encrypted = false;          // between workers and servers
  // Whether a member that goes before the start may be replaced, as by a service manager.
  bool keeps_ranks_open = false;
  std::string address;  // where the scheduler listens, for messages

  int min_workers = 0;         // zero: the loss of a worker ends the job, and none may join
  Seconds rejoin_timeout{60};  // how long a job with too few workers waits for more
  int planned_workers = 0;     // for whom the global batch is meant; zero: `workers`
  int restarts = 0;            // that came before this job
  bool trace = false;
};

// The core of the scheduler: messages and the time go in, orders come out. It touches no socket,
// file or clock. Failures do not throw; they end the job.
class Job {
 public:
  enum class Phase : std::uint8_t { kGathering, kRunning, kFinishing, kSucceeded, kFailed };

  // The observer and the hooks, if any, outlive it.
  Job(const JobConfig& config, JobObserver& observer, CheckpointHooks* hooks = nullptr);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  void receive(const std::string& peer, const Packet<wire::ToScheduler>& packet, Time now);
  void disconnected(const std::string& peer);

  // Enforces deadlines. Call it several times a second.
  void tick(Time now);

  // No worker process is left. If none ever joined, the job ends well, with nothing done.
  void workers_exited();

  void abort(const std::string& error) { end_with(error); }

  // Fails the job as interrupted by `signal`: after a last checkpoint if it takes checkpoints and
  // its program can regroup, else at once. Later requests change nothing.
  void request_stop(int signal);

  std::vector<Order> take_orders();

  // For the log: applicants that were refused, and messages that were dropped.
  std::vector<std::string> take_notices();

  // For the launcher.
  std::vector<JobNews> take_news();

  Phase phase() const { return phase_; }
  bool ended() const { return phase_ == Phase::kSucceeded || phase_ == Phase::kFailed; }
  const std::string& error() const { return error_; }
  // Whether a member failed or vanished, so that it knows the cause better than we do.
  bool member_at_fault() const { return member_at_fault_; }
  // Whether the job is to end after its next checkpoint, and the signal that asked for it, or 0.
  bool stopping() const { return !stop_cause_.empty(); }
  int stop_signal() const { return stop_signal_; }
  bool saves_model() const { return save_model_; }
  // The connection of the member whose silence ended the job, or "".
  const std::string& silent_peer() const { return silent_peer_; }

  const JobConfig& config() const { return config_; }
  const Roster& roster() const { return roster_; }
  Seconds awake() const { return awake_; }
  std::uint64_t generation() const { return outbox_.stamp.generation(); }
  // Over the whole run, also before it was resumed.
  std::uint64_t steps() const { return steps_; }
  std::uint64_t total_steps() const { return total_steps_; }
  int workers_lost() const { return workers_lost_; }
  int workers_entered() const { return workers_entered_; }
  // Whether it has too few workers, and waits for more.
  bool short_of_workers() const { return short_since_.has_value(); }
  bool waits_at_barrier(const Member& member) const {
    return member.is_worker() && (member.arrival || barrier_.holds(member.rank));
  }

 private:
  // How far a joiner has come through the job's descriptions and declarations.
  struct Audition {
    std::size_t passed = 0;
    std::optional<wire::Barrier> waiting;
  };

  struct Signal {
    int number = 0;
    Seconds heard{0};
  };

  // Runs `action`, and then whatever that has made possible. An Error from either ends the job.
  template <typename Action>
  void act(Action action);
  void hear(const std::string& peer, const Packet<wire::ToScheduler>& packet);
  void reassure(Member& member);
  void hear_worker(Member& worker, const Packet<wire::ToScheduler>& packet);
  void on_report(Member& worker, const Packet<wire::ToScheduler>& packet);
  void hear_server(Member& server, const Packet<wire::ToScheduler>& packet);
  void lease(const Member& worker, const wire::LeaseRequest& request);
  void agree(const std::optional<wire::Barrier>& barrier);
  void check_deadlines();
  void advance();
  void release_barrier();
  void grant_permits();

  // In job_admission.cpp.
  void join(const std::string& peer, const wire::Join& join);
  void start_if_complete();
  void welcome(const std::vector<Member*>& members);
  void admit_joiner(const std::string& peer, const wire::Join& join);
  void hear_joiner(Member& joiner, const Packet<wire::ToScheduler>& packet);
  void attend_to_joiners();
  void refuse_joiner(Member& joiner, const std::string& reason);

  // In job_membership.cpp.
  void arrive(Member& worker, const wire::Arrival& arrival);
  void lose(Member& member, JobNews::Kind kind, const std::string& cause);
  void remove_worker(Member& worker, const std::string& farewell);
  void regroup_if_complete();
  bool has_enough_workers();

  // In job_ending.cpp.
  bool outlasts(const Member& member, const wire::Failure& failure) const;
  void hear_failure(Member& member, const wire::Failure& failure);
  void hear_stop_request(Member& member, int signal);
  void heed_signalled_workers();
  void stop_after_checkpoint(const std::string& cause);
  void leave(Member& worker, const wire::Leave& leave);
  void finish_if_all_left();
  void end_with(const std::string& error, const std::vector<Fault>& at_fault = {});
  void dismiss(Member& member);

  JobConfig config_;
  JobObserver* observer_;
  CheckpointHooks no_hooks_;
  CheckpointHooks* hooks_;
  Roster roster_;
  Outbox outbox_;
  Barrier barrier_;
  Regrouping regrouping_{roster_, outbox_};
  Leases leases_;
  StalenessGate gate_;

  Phase phase_ = Phase::kGathering;
  std::string error_;
  std::string silent_peer_;
  bool member_at_fault_ = false;
  bool workers_exited_ = false;
  bool save_model_ = false;
  AwakeClock clock_;
  Time now_;
  Seconds awake_{0};
  std::uint64_t steps_ = 0;
  std::uint64_t total_steps_ = 0;
  std::optional<wire::Barrier> agreed_;  // and not yet released
  std::string first_to_leave_;
  int shards_reported_ = 0;
  std::vector<std::string> notices_;
  std::vector<JobNews> news_;

  bool stepping_ = false;  // the workers' program can regroup
  bool leased_ = false;
  std::vector<wire::Barrier> agreements_;  // that a joiner must match
  std::map<std::string, Audition> auditions_;
  std::set<std::string> given_up_;  // connections
  std::vector<Fault> losses_;       // since the last regroup
  std::string lost_initialiser_;    // how worker 0 was lost
  int workers_lost_ = 0;
  int workers_entered_ = 0;
  std::optional<Seconds> short_since_;

  std::map<std::string, Signal> signalled_;  // workers that may be the only ones to get it
  std::string stop_cause_;
  int stop_signal_ = 0;
  Seconds stop_requested_{0};
  bool stop_ordered_ = false;
  bool too_few_ = false;
};

}  // namespace paceline
