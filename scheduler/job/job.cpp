#include "scheduler/job/job.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/base/error.h"
#include "common/program/program.h"

namespace paceline {

Job::Job(const JobConfig& config, JobObserver& observer, CheckpointHooks* hooks)
    : config_(config),
      observer_(&observer),
      hooks_(hooks != nullptr ? hooks : &no_hooks_),
      roster_(config.workers, config.servers, config.mode),
      barrier_(config.workers) {
  outbox_.stamp.set_job(config.id);
  outbox_.stamp.set_generation(1);
}

std::vector<Order> Job::take_orders() {
  for (CheckpointOrder& order : hooks_->take_orders()) {
    const std::vector<Member*>& members = roster_.of(order.role);
    const auto found = std::ranges::find(members, order.rank, &Member::rank);
    if (found == members.end() || (*found)->dismissed || (*found)->is_joiner()) continue;
    *outbox_.to((*found)->peer).mutable_checkpoint() = std::move(order.part);
    outbox_.orders.back().payloads = std::move(order.payloads);
  }
  return std::exchange(outbox_.orders, {});
}

std::vector<std::string> Job::take_notices() { return std::exchange(notices_, {}); }

std::vector<JobNews> Job::take_news() { return std::exchange(news_, {}); }

template <typename Action>
void Job::act(Action action) {
  try {
    action();
    if (phase_ == Phase::kRunning) advance();
  } catch (const Error& error) {
    end_with(error.what());
  }
}

void Job::receive(const std::string& peer, const Packet<wire::ToScheduler>& packet, Time now) {
  awake_ = clock_.advance(now_ = now);
  if (given_up_.contains(peer)) return;
  act([&] {
    try {
      hear(peer, packet);
    } catch (const StrayMessage& stray) {
      const Member* member = roster_.find(peer);
      notices_.push_back(fmt::format("dropped a message from {}: {}",
                                     member != nullptr ? member->name() : "a stranger",
                                     stray.what()));
    }
  });
}

void Job::hear(const std::string& peer, const Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  Member* member = roster_.find(peer);
  if (member == nullptr) {
    if (!message.has_join()) fail<StrayMessage>("it has not joined");
    return join(peer, message.join());
  }
  if (member->dismissed) return;
  member->heard = awake_;
  // A member's heartbeats may be queued behind its weights, so any message can earn an answer.
  if (message.has_heartbeat() ||
      awake_ - member->answered > 2 * heartbeat_period(config_.timeout)) {
    reassure(*member);
  }
  if (message.has_heartbeat() || member->left) return;
  if (member->stage != JoinStage::kMember) {
    hear_joiner(*member, packet);
  } else if (message.has_failure()) {
    hear_failure(*member, message.failure());
  } else if (message.has_stop_request()) {
    const std::uint32_t signal = message.stop_request().signal();
    hear_stop_request(*member, signal > 0 && signal < NSIG ? static_cast<int>(signal) : SIGTERM);
  } else if (phase_ == Phase::kGathering) {
    fail<StrayMessage>("the job has not started");
  } else if (message.has_account()) {
    observer_->accounted(*member, packet, now_);
  } else if (message.has_checkpoint()) {
    hooks_->receive(member->join.role(), member->rank, packet);
  } else if (member->is_worker()) {
    hear_worker(*member, packet);
  } else {
    hear_server(*member, packet);
  }
}

void Job::reassure(Member& member) {
  member.answered = awake_;
  outbox_.to(member.peer).mutable_heartbeat()->set_timeout_seconds(config_.timeout.count());
}

void Job::workers_exited() {
  workers_exited_ = true;
  act([&] { start_if_complete(); });
}

void Job::hear_worker(Member& worker, const Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (message.has_barrier()) {
    if (agreed_) fail<StrayMessage>("it is already at a barrier");
    agree(barrier_.arrive(worker.rank, worker.join.host(), message.barrier()));
  } else if (message.has_lease_request()) {
    lease(worker, message.lease_request());
  } else if (message.has_permit_request()) {
    gate_.ask(worker.rank, message.permit_request().max_staleness());
  } else if (message.has_stepping()) {
    stepping_ = true;
  } else if (message.has_held()) {
    regrouping_.on_held(worker, message.held());
  } else if (message.has_arrival()) {
    arrive(worker, message.arrival());
  } else if (message.has_leave()) {
    leave(worker, message.leave());
  } else if (message.has_step() || message.has_epoch() || message.has_validation() ||
             message.has_input()) {
    on_report(worker, packet);
  } else {
    fail<StrayMessage>("it is out of turn");
  }
}

void Job::on_report(Member& worker, const Packet<wire::ToScheduler>& packet) {
  if (packet.header.has_step()) {
    const wire::StepReport& report = packet.header.step();
    outbox_.stamp.set_step(std::max(outbox_.stamp.step(), report.step()));
    worker.pace.add(report);
    steps_ = roster_.mode() == wire::ASYNC ? steps_ + 1 : std::max(steps_, worker.pace.step);
    leases_.finish(worker.rank, report.step());
  }
  regrouping_.on_report(worker, packet.header);
  observer_->reported(worker, packet, now_);
}

void Job::lease(const Member& worker, const wire::LeaseRequest& request) {
  leased_ = true;
  if (!request.has_limit()) {
    return outbox_.to(worker.peer).mutable_lease()->set_number(leases_.take_untracked());
  }
  Leases::Speeds speeds{.own = worker.pace.rate()};
  for (const Member* other : roster_.active()) {
    if (other->arrival) continue;  // it takes no more before the regroup
    speeds.fastest = std::max(speeds.fastest, other->pace.rate());
    speeds.total += other->pace.rate();
  }
  const std::optional<std::uint64_t> batch = leases_.take(worker.rank, request.limit(), speeds);
  wire::Lease& lease = *outbox_.to(worker.peer).mutable_lease();
  lease.set_number(batch.value_or(0));
  lease.set_none(!batch);
}

void Job::agree(const std::optional<wire::Barrier>& barrier) {
  if (!barrier) return;
  if (!lost_initialiser_.empty() && (barrier->has_declaration() || barrier->initialised())) {
    return end_with(
        lost_initialiser_ + "\n  The others cannot go on without its first values of the keys.",
        {Fault{JobNews::Kind::kVanished, wire::WORKER, 0}});
  }
  total_steps_ = std::max(total_steps_, barrier->description().total_steps());
  hooks_->agreed(*barrier);
  observer_->agreed(*barrier);
  agreed_ = barrier;
}

void Job::hear_server(Member& server, const Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (message.has_membership_ack()) return regrouping_.on_ack(server, message.membership_ack());
  if (phase_ != Phase::kFinishing || !(message.has_weights() || message.has_shard())) {
    fail<StrayMessage>("it is out of turn");
  }
  observer_->reported(server, packet, now_);
  if (!message.has_shard()) return;
  dismiss(server);
  if (++shards_reported_ == config_.servers) phase_ = Phase::kSucceeded;
}

void Job::advance() {
  release_barrier();
  attend_to_joiners();
  regroup_if_complete();
  if (phase_ != Phase::kRunning) return;
  regrouping_.announce_step();
  grant_permits();
  finish_if_all_left();
}

void Job::release_barrier() {
  if (barrier_.open() && !first_to_leave_.empty()) {
    fail("{} has finished, but others still wait for it at a barrier or in init.", first_to_leave_);
  }
  if (!agreed_ || hooks_->restoring()) return;
  for (const Member* worker : roster_.active()) outbox_.to(worker->peer).mutable_release();
  if (config_.min_workers > 0 && has_content(*agreed_)) agreements_.push_back(std::move(*agreed_));
  agreed_.reset();
}

void Job::grant_permits() {
  const auto answer = [&](int rank, bool granted) {
    const Member* worker = *std::ranges::find(roster_.of(wire::WORKER), rank, &Member::rank);
    outbox_.to(worker->peer).mutable_permit()->set_granted(granted);
  };
  // A lost worker's last pushes may land until the regroup, so nothing begins before that.
  if (regrouping_.called()) {
    for (const int rank : gate_.turn_away()) answer(rank, false);
  }
  while (const std::optional<int> rank = gate_.admit()) answer(*rank, true);
}

void Job::disconnected(const std::string& peer) {
  given_up_.erase(peer);
  Member* member = roster_.find(peer);
  if (member == nullptr || member->dismissed || member->left) return;
  if (phase_ == Phase::kGathering && config_.keeps_ranks_open) {
    notices_.push_back(member->name() + " left before the start, and its place is open again");
    return roster_.remove(peer, config_.mode);
  }
  act([&] {
    lose(*member, JobNews::Kind::kVanished,
         "exited or lost its connection before the job was done.");
    given_up_.erase(peer);
  });
}

void Job::tick(Time now) {
  awake_ = clock_.advance(now_ = now);
  if (!ended()) act([&] { check_deadlines(); });
}

void Job::check_deadlines() {
  if (phase_ == Phase::kGathering && awake_ > config_.start_timeout) {
    return end_with(
        fmt::format("{} did not join within {:g} s.{}{}", roster_.missing(),
                    config_.start_timeout.count(),
                    config_.address.empty() ? "" : "\n  The scheduler waited at ", config_.address),
        absentees(roster_));
  }
  std::vector<Member*> silent;
  // Servers first: the loss of a host that has one ends the job, whatever else it held.
  for (const wire::Role role : {wire::SERVER, wire::WORKER}) {
    for (Member* member : roster_.of(role)) {
      const bool awaited = !member->dismissed && !member->left;
      if (awaited && awake_ - member->heard > config_.timeout) silent.push_back(member);
    }
  }
  for (Member* member : silent) {
    if (ended()) return;
    lose(*member, JobNews::Kind::kSilent,
         fmt::format("has been silent for {:g} s: it is frozen, or cannot be reached.",
                     config_.timeout.count()));
  }
  heed_signalled_workers();
  if (too_few_ && awake_ - stop_requested_ > Seconds(hooks_->terms().stop_seconds())) {
    end_with(stop_cause_, losses_);
  }
}

void Job::request_stop(int signal) {
  if (ended() || stop_signal_ != 0) return;
  stop_signal_ = signal;
  act([&] { stop_after_checkpoint(describe_interruption(signal)); });
}

}  // namespace paceline
