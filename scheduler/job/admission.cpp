// The part of Job that lets members in: at the start, and into a job that runs.

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "scheduler/job/host_groups.h"
#include "scheduler/job/job.h"

namespace paceline {

void Job::join(const std::string& peer, const wire::Join& join) {
  if (phase_ == Phase::kFailed) {
    outbox_.to(peer).mutable_stop()->set_error(error_);
    return;
  }
  try {
    if (ended()) fail("the job is over");
    if (phase_ != Phase::kGathering && join.role() == wire::WORKER) return admit_joiner(peer, join);
    Member& member = roster_.admit(peer, join);
    member.heard = awake_;
    reassure(member);
  } catch (const Error& reason) {
    // A stranger or a leftover of another job must not end this one.
    wire::Stop& stop = *outbox_.to(peer).mutable_stop();
    stop.set_error(fmt::format("the scheduler refused this member: {}", reason.what()));
    stop.set_own_fault(true);
    notices_.push_back(fmt::format("refused a member on {:.100}: {}", join.host(), reason.what()));
    return;
  }
  start_if_complete();
}

void Job::start_if_complete() {
  if (phase_ != Phase::kGathering) return;
  if (workers_exited_ && roster_.joined(wire::WORKER) == 0 &&
      roster_.joined(wire::SERVER) == config_.servers) {
    phase_ = Phase::kSucceeded;
    for (Member* server : roster_.of(wire::SERVER)) dismiss(*server);
  }
  if (!roster_.complete()) return;
  roster_.assign_ranks();
  roster_.require_reachable_servers();
  phase_ = Phase::kRunning;
  steps_ = hooks_->terms().step();
  outbox_.stamp.set_step(steps_);
  leases_.start(steps_);
  regrouping_.start(steps_);
  welcome(roster_.of(wire::SERVER));
  welcome(roster_.of(wire::WORKER));
  for (const Member* worker : roster_.of(wire::WORKER)) hooks_->worker_entered(worker->rank, 0);
  news_.push_back({JobNews::Kind::kStarted, {}});
  observer_->started(roster_);
  const std::string note = HostGroups(roster_, config_.min_workers).describe();
  if (!note.empty()) observer_->announce(note);
}

// The members have one role, and are in order of rank.
void Job::welcome(const std::vector<Member*>& members) {
  wire::Welcome welcome;
  welcome.set_workers(config_.workers);
  welcome.set_planned_workers(config_.planned_workers);
  welcome.set_min_workers(config_.min_workers);
  welcome.set_mode(roster_.mode());
  welcome.set_encrypted(config_.encrypted);
  welcome.set_trace(config_.trace);
  welcome.set_timeout_seconds(config_.timeout.count());
  *welcome.mutable_checkpoints() = hooks_->terms();
  if (!members.front()->is_worker()) welcome.mutable_checkpoints()->clear_program_state();
  std::map<std::string, int> servers_on;
  for (const Member* server : roster_.of(wire::SERVER)) {
    wire::ServerAddress& address = *welcome.add_servers() = server->join.address();
    address.set_host_name(server->join.host());
    ++servers_on[server->join.machine()];
  }
  std::map<std::string, int> workers_on;
  std::map<const Member*, int> local_ranks;
  for (const Member* worker : roster_.of(wire::WORKER)) {
    local_ranks[worker] = workers_on[worker->join.machine()]++;
  }
  const HostGroups neighbourhoods(roster_, config_.min_workers);
  for (Member* member : members) {
    neighbourhoods.introduce(*member, welcome);
    member->sharers = std::max(welcome.host_peers_size(), 1);
    welcome.set_rank(member->rank);
    welcome.set_joining(member->is_joiner());
    welcome.set_local_rank(local_ranks[member]);
    welcome.set_local_workers(workers_on[member->join.machine()]);
    welcome.set_local_servers(servers_on[member->join.machine()]);
    wire::ToMember& order = outbox_.to(member->peer);
    order.mutable_stamp()->set_generation(member->since);
    *order.mutable_welcome() = welcome;
  }
}

void Job::admit_joiner(const std::string& peer, const wire::Join& join) {
  if (config_.min_workers == 0) {
    roster_.require_fit(join);
    fail("the job already has its {}. Only one with --min-workers takes more.",
         format_count(config_.workers, "worker"));
  }
  if (phase_ != Phase::kRunning || !first_to_leave_.empty() || stopping()) {
    fail("the job is ending");
  }
  Member& joiner = roster_.admit_joiner(peer, join);
  joiner.heard = awake_;
  joiner.since = generation() + 1;
  auditions_[peer] = {};
  reassure(joiner);
  regrouping_.publish_membership();
}

void Job::hear_joiner(Member& joiner, const Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (message.has_failure()) return refuse_joiner(joiner, message.failure().cause());
  if (message.has_stop_request()) return refuse_joiner(joiner, "it was told to stop");
  if (message.has_leave()) return remove_worker(joiner, "");
  // These tell of its own preparations, which are no part of the job's account.
  if (message.has_input() || message.has_account() || message.has_stepping()) return;
  if (joiner.stage != JoinStage::kPreparing) fail<StrayMessage>("it is out of turn");
  Audition& audition = auditions_.at(joiner.peer);
  if (audition.waiting || joiner.arrival) fail<StrayMessage>("it is out of turn");
  if (message.has_arrival()) {
    joiner.arrival = message.arrival();
    regrouping_.call();
  } else if (!message.has_barrier()) {
    refuse_joiner(joiner, "its program did not call regroup before its first step");
  } else if (has_content(message.barrier())) {
    audition.waiting = message.barrier();
  } else {
    outbox_.to(joiner.peer).mutable_release();
  }
}

void Job::attend_to_joiners() {
  for (auto next = auditions_.begin(); next != auditions_.end();) {
    Member& joiner = *roster_.find(next->first);
    Audition& audition = (next++)->second;
    if (joiner.stage == JoinStage::kAdmitted && regrouping_.acknowledged(joiner.since)) {
      joiner.stage = JoinStage::kPreparing;
      welcome({&joiner});
    }
    // A joiner that is ahead of the job waits for it.
    if (audition.passed == agreements_.size()) continue;
    if (joiner.arrival) {
      refuse_joiner(joiner, "it has not described and initialised all that the job has");
    } else if (const auto message = std::exchange(audition.waiting, std::nullopt)) {
      if (const auto difference = compare(agreements_[audition.passed++], *message)) {
        refuse_joiner(joiner, fmt::format("it differs from the job.\n  The job {}, but\n  it {}.",
                                          difference->first, difference->second));
      } else {
        outbox_.to(joiner.peer).mutable_release();
      }
    }
  }
}

void Job::refuse_joiner(Member& joiner, const std::string& reason) {
  observer_->announce(
      fmt::format("warning: a worker on {} did not join: {}", joiner.join.host(), reason));
  remove_worker(joiner, "this worker cannot join the job: " + reason);
}

}  // namespace paceline
