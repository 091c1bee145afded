#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/base/clock.h"
#include "scheduler/job/admission.h"
#include "scheduler/job/barrier.h"
#include "scheduler/job/broken_links.h"
#include "scheduler/job/departures.h"
#include "scheduler/job/grants/step_grants.h"
#include "scheduler/job/job_servers.h"
#include "scheduler/job/progress_watch.h"
#include "scheduler/job/shutdown.h"
#include "scheduler/job/silence_watch.h"

namespace paceline {

// A part of a checkpoint, for one worker or one shard.
struct CheckpointOrder {
  wire::Role role = wire::WORKER;
  int rank = 0;
  wire::CheckpointPart part;
  std::vector<Payload> payloads;
};

// The core of the scheduler: messages and the time go in, and Effects come out. It touches no
// socket, file or clock, and calls nobody. Failures do not throw; they end the job.
class Job {
 public:
  explicit Job(JobConfig config);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // The inputs. After each, call next_effects until it returns nothing.
  void receive(const std::string& peer, Packet<wire::ToScheduler> packet, Time now);
  void disconnected(const std::string& peer);
  // Enforces deadlines. Call it several times a second.
  void tick(Time now);
  // That worker's command has ended well. If all do so and none has joined, the job ends well too,
  // with nothing done. If only some have joined, it fails.
  void worker_exited(int rank);
  // The launcher's word on the member whose Join has that number. One that has ended is lost at the
  // next tick, so that its last messages may still come first.
  void process_ended(std::uint32_t process) { ended_processes_.insert(process); }
  void process_departs(std::uint32_t process, int signal);
  // Fails the job as interrupted by `signal`. If its program can regroup, that is after a last
  // checkpoint, or at once if it takes none. Any other program is to get the signal itself, and the
  // job drains: it goes on until the workers have ended. Later requests change nothing.
  void request_stop(int signal);

  // Asking again says that the events so far are dealt with. Only then does the job release a
  // barrier or let a worker go, so an event can still be answered with one of the calls below.
  std::optional<Effects> next_effects();

  void abort(const std::string& error) { shutdown_.abort(error); }
  // While it is held, workers stay at a barrier that all have reached.
  void hold_barrier(bool held) { barrier_held_ = held; }
  // While it is held, servers stay after the workers have left, and their rows can be read.
  void hold_finish(bool held) { servers_.orders().hold_finish(held); }
  void read_rows(int shard, wire::TableRequests requests) {
    servers_.orders().read_rows(shard, std::move(requests));
  }
  // Has the workers regroup for a checkpoint. Returns false if they cannot be asked now.
  bool call_checkpoint();
  // For a last checkpoint. A job that fails then keeps the members that are not at fault, and
  // passes on their checkpoints' parts and their steps, until they are released.
  void hold_members_on_failure(bool hold) { shutdown_.hold_members_on_failure(hold); }
  bool holds_members() const { return shutdown_.holds_members(); }
  void release_members() { shutdown_.release_members(); }
  // Whether that worker, or the server of that shard, is still there and has been heard lately.
  bool reaches(wire::Role role, int rank) const;
  // Unless that member has gone.
  void send(CheckpointOrder order);
  void send(const std::string& peer, wire::ModelAnswer answer);
  void send(const std::string& peer, const wire::WeightsTaken& taken);
  // Notes that a message from `peer` was dropped.
  void note_stray(const std::string& peer, const StrayMessage& stray);

  JobPhase phase() const { return shutdown_.phase(); }
  bool ended() const { return shutdown_.ended(); }
  bool stopping() const { return shutdown_.stopping(); }
  bool draining() const { return shutdown_.draining(); }
  bool short_of_workers() const { return shutdown_.short_of_workers(); }
  const JobOutcome& outcome() const { return shutdown_.outcome(); }
  const std::string& error() const { return outcome().error; }

  const JobConfig& config() const { return config_; }
  const Roster& roster() const { return roster_; }
  const ShardPlacement& shards() const { return shards_; }
  Seconds awake() const { return awake_; }
  std::uint64_t generation() const { return outbox_.stamp.generation(); }
  // Over the whole run, also before it was resumed.
  std::uint64_t steps() const { return steps_; }
  std::uint64_t total_steps() const { return total_steps_; }
  int workers_lost() const { return workers_lost_; }
  int workers_entered() const { return workers_entered_; }
  // Samples per second of late. It falls while no step ends.
  double speed() const;
  const ProgressWatch& progress() const { return progress_; }
  bool waits_at_barrier(const Member& member) const {
    return member.is_worker() && (member.arrival || barrier_.holds(member.rank));
  }

 private:
  template <typename Action>
  void on_input(Action action);
  void on_message(const std::string& peer, Packet<wire::ToScheduler>& packet);
  void on_message_after_failure(Member& member, Packet<wire::ToScheduler>& packet);
  void on_join(const std::string& peer, const wire::Join& join);
  void on_failure(Member& member, const wire::Failure& failure);
  void on_leave(Member& worker, const wire::Leave& leave);
  bool leaves_interrupted(Member& member);
  void on_worker_message(Member& worker, Packet<wire::ToScheduler>& packet);
  void on_step(Member& worker, const wire::StepReport& report);
  void on_arrival(Member& worker, const wire::Arrival& arrival);
  void send_heartbeat(Member& member);
  void start_if_complete();
  void agree(std::optional<wire::Barrier> barrier);
  void lose_absent_members();
  void review_progress();
  void tell_of_slowness();
  void lose(Member& member, JobNews::Kind kind, const std::string& cause);
  void drop(Member& worker, JobNews::Kind news, const std::string& farewell);
  void mend_broken_links();

  // Does whatever the inputs have made possible.
  void advance();
  void release_barrier();
  void regroup_if_complete();

  JobConfig config_;
  Roster roster_;
  Outbox outbox_;
  Regrouping regrouping_{roster_, outbox_};
  Shutdown shutdown_{config_, roster_, outbox_, regrouping_};
  ShardPlacement shards_{config_, roster_, outbox_};
  BrokenLinks broken_links_{roster_, shards_};
  Admission admission_{config_, roster_, outbox_, regrouping_, shutdown_, shards_};
  JobServers servers_{config_, roster_, outbox_, shutdown_, admission_, shards_};
  SilenceWatch silence_{config_, roster_, shards_};
  Departures departures_{config_, roster_, regrouping_, shutdown_, shards_};
  std::set<std::uint32_t> ended_processes_;
  StepGrants grants_{roster_, outbox_};
  Barrier barrier_;
  ProgressWatch progress_{config_, roster_, barrier_, grants_.gate(), grants_.leases()};
  std::optional<Seconds> told_of_slowness_;
  std::optional<wire::Barrier> agreed_;  // and not yet released
  bool barrier_held_ = false;
  int initialiser_ = 0;           // the rank that gives keys their first values
  std::string lost_initialiser_;  // how it was lost

  AwakeClock clock_;
  Seconds awake_{0};
  bool advanced_ = true;  // since the last input
  std::uint64_t steps_ = 0;
  std::uint64_t total_steps_ = 0;
  int workers_lost_ = 0;
  int workers_entered_ = 0;
};

}  // namespace paceline
