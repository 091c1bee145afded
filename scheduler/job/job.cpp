#include "scheduler/job/job.h"

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/program.h"
#include "scheduler/job/host_groups.h"

namespace paceline {
namespace {

constexpr const char* kVanishedCause = "exited or lost its connection before the job was done.";

}  // namespace

Job::Job(JobConfig config)
    : config_(std::move(config)),
      roster_(config_.workers, config_.servers, config_.mode),
      barrier_(config_.workers) {
  outbox_.stamp.set_job(config_.id);
  outbox_.stamp.set_generation(1);
}

template <typename Action>
void Job::on_input(Action action) {
  advanced_ = false;
  try {
    action();
  } catch (const Error& error) {
    abort(error.what());
  }
}

std::optional<Effects> Job::next_effects() {
  if (outbox_.events.empty() && !advanced_) {
    if (phase() == JobPhase::kRunning) on_input([&] { advance(); });
    advanced_ = true;
  }
  if (outbox_.empty()) return std::nullopt;
  return std::exchange<Effects>(outbox_, {});
}

bool Job::call_checkpoint() {
  if (!shutdown_.can_regroup() || shutdown_.begun()) return false;
  advanced_ = false;
  return regrouping_.call_for_checkpoint(steps_);
}

bool Job::reaches(wire::Role role, int rank) const {
  const Member* member = role == wire::SERVER ? &shards_.primary(rank) : roster_.find(role, rank);
  return member != nullptr && !member->dismissed &&
         awake_ - member->heard < heartbeat_period(config_.timeout) + Seconds(2);
}

void Job::send(CheckpointOrder order) {
  if (order.role == wire::SERVER) {
    return servers_.orders().send(order.rank, order.part, std::move(order.payloads));
  }
  const Member* member = roster_.find(order.role, order.rank);
  if (member == nullptr || member->dismissed || member->is_joiner()) return;
  *outbox_.to(member->peer).mutable_checkpoint() = std::move(order.part);
  outbox_.orders.back().payloads = std::move(order.payloads);
}

void Job::send(const std::string& peer, wire::ModelAnswer answer) {
  const Member* member = roster_.find(peer);
  if (member != nullptr && !member->dismissed)
    *outbox_.to(peer).mutable_model() = std::move(answer);
}

void Job::send(const std::string& peer, const wire::WeightsTaken& taken) {
  const Member* member = roster_.find(peer);
  if (member != nullptr && !member->dismissed) *outbox_.to(peer).mutable_weights_taken() = taken;
}

void Job::note_stray(const std::string& peer, const StrayMessage& stray) {
  const Member* member = roster_.find(peer);
  outbox_.notices.push_back(fmt::format("dropped a message from {}: {}",
                                        member != nullptr ? member->name() : "a stranger",
                                        stray.what()));
}

void Job::receive(const std::string& peer, Packet<wire::ToScheduler> packet, Time now) {
  awake_ = clock_.advance(now);
  if (admission_.shuts_out(peer)) return;
  on_input([&] {
    try {
      on_message(peer, packet);
    } catch (const StrayMessage& stray) {
      note_stray(peer, stray);
    }
  });
}

void Job::disconnected(const std::string& peer) {
  if (Member* member = roster_.find(peer); member != nullptr && member->is_awaited()) {
    if (phase() == JobPhase::kGathering && config_.keeps_ranks_open) {
      outbox_.notices.push_back(member->name() +
                                " left before the start, and its place is open again");
      return roster_.remove(peer, config_.mode);
    }
    on_input([&] { lose(*member, JobNews::Kind::kVanished, kVanishedCause); });
  }
  admission_.disconnected(peer);
}

void Job::tick(Time now) {
  awake_ = clock_.advance(now);
  if (ended()) return;
  on_input([&] {
    shutdown_.check_deadlines(awake_);
    review_progress();
    lose_absent_members();
    mend_broken_links();
    for (const std::string& peer : departures_.settle(awake_)) {
      Member& worker = *roster_.find(peer);
      lose(worker, JobNews::Kind::kVanished,
           fmt::format("was {}.", describe_interruption(worker.departing)));
    }
  });
}

void Job::worker_exited(int rank) {
  shutdown_.on_worker_exit(rank);
  on_input([&] { start_if_complete(); });
}

void Job::process_departs(std::uint32_t process, int signal) {
  on_input([&] {
    for (const auto& [peer, member] : roster_.all()) {
      if (member.join.process() == process && member.is_awaited() && !member.is_joiner())
        return departures_.on_host_signal(member, signal, awake_);
    }
  });
}

void Job::request_stop(int signal) {
  on_input([&] { departures_.interrupt(signal, awake_); });
}

void Job::on_message(const std::string& peer, Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  Member* member = roster_.find(peer);
  if (member == nullptr) {
    if (!message.has_join()) fail<StrayMessage>("it has not joined");
    return on_join(peer, message.join());
  }
  if (member->dismissed) return;
  member->heard = awake_;
  if (message.heartbeat().has_activity()) {
    if (member->is_active()) progress_.on_activity(*member, message.heartbeat().activity());
    return;
  }
  // A member's heartbeats may be queued behind its weights, so any message can earn an answer.
  if (message.has_heartbeat() ||
      awake_ - member->answered > 2 * heartbeat_period(config_.timeout)) {
    send_heartbeat(*member);
  }
  if (message.has_heartbeat() || member->left) return;
  if (ended()) return on_message_after_failure(*member, packet);
  if (message.has_unreachable()) {
    broken_links_.add(*member, message.unreachable(), awake_);
    mend_broken_links();
  } else if (member->stage != JoinStage::kMember) {
    admission_.on_joiner_message(*member, message);
  } else if (message.has_failure()) {
    on_failure(*member, message.failure());
  } else if (message.has_stop_request()) {
    const std::uint32_t signal = message.stop_request().signal();
    departures_.on_stop_request(
        *member, signal > 0 && signal < NSIG ? static_cast<int>(signal) : SIGTERM, awake_);
  } else if (!roster_.started()) {
    fail<StrayMessage>("the job has not started");
  } else if (message.has_account() || (message.has_checkpoint() && member->is_worker())) {
    outbox_.events.emplace_back(job_event::Received{member, std::move(packet)});
  } else if (member->is_worker()) {
    on_worker_message(*member, packet);
  } else if (message.has_memory_shortage()) {
    servers_.on_memory_shortage(*member, message.memory_shortage(), awake_);
  } else if (message.has_membership_ack()) {
    regrouping_.on_ack(*member, message.membership_ack());
  } else {
    servers_.on_message(*member, packet);
  }
}

void Job::on_message_after_failure(Member& member, Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (member.stage != JoinStage::kMember || message.has_failure() || message.has_leave()) {
    shutdown_.release(member);
  } else if (member.is_worker() && (message.has_checkpoint() || message.has_step())) {
    outbox_.events.emplace_back(job_event::Received{&member, std::move(packet)});
  } else if (message.has_checkpoint()) {
    servers_.on_message(member, packet);
  }
}

void Job::send_heartbeat(Member& member) {
  member.answered = awake_;
  outbox_.to(member.peer).mutable_heartbeat()->set_timeout_seconds(config_.timeout.count());
}

void Job::on_join(const std::string& peer, const wire::Join& join) {
  Member* member = admission_.admit(peer, join);
  if (member == nullptr) return;
  member->heard = awake_;
  send_heartbeat(*member);
  start_if_complete();
}

void Job::start_if_complete() {
  if (phase() != JobPhase::kGathering) return;
  if (!roster_.complete()) return shutdown_.check_exited_workers();
  roster_.start();
  steps_ = config_.checkpoints.step();
  outbox_.stamp.set_step(steps_);
  grants_.start(steps_);
  regrouping_.start(steps_);
  outbox_.news.push_back({JobNews::Kind::kStarted, {}});
  outbox_.events.emplace_back(job_event::Started{&roster_});
  shards_.start();
  admission_.welcome(roster_.of(wire::SERVER));
  admission_.welcome(roster_.of(wire::WORKER));
  const std::string note = HostGroups(roster_, config_.min_workers).describe();
  if (!note.empty()) outbox_.announce(note);
}

void Job::on_leave(Member& worker, const wire::Leave& leave) {
  shutdown_.on_leave(worker, leave);
  grants_.remove(worker.rank);
  outbox_.events.emplace_back(job_event::Left{worker.rank});
}

// However a worker ends of the signal, the others keep the store for as long as they need to save.
bool Job::leaves_interrupted(Member& member) {
  if (!draining() || !member.is_worker()) return false;
  shutdown_.dismiss_interrupted(member);
  on_leave(member, {});
  return true;
}

void Job::on_failure(Member& member, const wire::Failure& failure) {
  if (leaves_interrupted(member)) return;
  if (!servers_.only_backs_up(member) && !shutdown_.survives_failure(member, failure, awake_))
    return;
  const std::string_view cause = failure.cause();
  std::string_view summary = cause.substr(0, cause.find('\n'));
  if (summary.ends_with('.')) summary.remove_suffix(1);
  lose(member, JobNews::Kind::kVanished, fmt::format("failed: {}.", summary));
}

void Job::on_worker_message(Member& worker, Packet<wire::ToScheduler>& packet) {
  const wire::ToScheduler& message = packet.header;
  if (message.has_barrier() || message.has_arrival() || message.has_permit_request())
    progress_.on_question(worker);
  if (message.has_barrier()) {
    if (agreed_) fail<StrayMessage>("it is already at a barrier");
    if (admission_.is_behind(worker)) return admission_.catch_up(worker, message.barrier());
    agree(barrier_.arrive(worker.rank, worker.join.host(), message.barrier()));
  } else if (message.has_lease_request()) {
    grants_.on_request(worker, message.lease_request());
  } else if (message.has_permit_request()) {
    grants_.on_request(worker, message.permit_request());
  } else if (message.has_stepping()) {
    shutdown_.on_ability_to_regroup(awake_);
    outbox_.events.emplace_back(job_event::Received{&worker, std::move(packet)});
  } else if (message.has_exchanging()) {
    shutdown_.on_exchange();
  } else if (message.has_held()) {
    regrouping_.on_held(worker, message.held());
  } else if (message.has_arrival()) {
    on_arrival(worker, message.arrival());
  } else if (message.has_model()) {
    shutdown_.expect_model_from_worker();
    outbox_.events.emplace_back(job_event::Received{&worker, std::move(packet)});
  } else if (message.has_leave()) {
    on_leave(worker, message.leave());
  } else if (message.has_step() || message.has_epoch() || message.has_validation() ||
             message.has_input()) {
    if (message.has_step()) on_step(worker, message.step());
    regrouping_.on_report(worker, message);
    outbox_.events.emplace_back(job_event::Received{&worker, std::move(packet)});
  } else {
    fail<StrayMessage>("it is out of turn");
  }
}

void Job::on_step(Member& worker, const wire::StepReport& report) {
  outbox_.stamp.set_step(std::max(outbox_.stamp.step(), report.step()));
  worker.pace.add(report, awake_);
  steps_ = roster_.in_step() ? std::max(steps_, worker.pace.step) : steps_ + 1;
  grants_.on_step(worker, report.step());
}

void Job::on_arrival(Member& worker, const wire::Arrival& arrival) {
  if (worker.arrival) fail<StrayMessage>("it is already at a regroup");
  shutdown_.on_ability_to_regroup(awake_);
  worker.arrival = arrival;
  grants_.on_arrival(worker, arrival);
}

void Job::agree(std::optional<wire::Barrier> barrier) {
  if (!barrier) return;
  if (barrier->has_declaration() && admission_.keys_are_lazy()) {
    initialiser_ = roster_.active().front()->rank;
    lost_initialiser_.clear();
  }
  if (!lost_initialiser_.empty() && !barrier->zeros() &&
      (barrier->has_declaration() || barrier->initialised())) {
    return shutdown_.abort(
        lost_initialiser_ + "\n  The others cannot go on without its first values of the keys.",
        JobNews{JobNews::Kind::kVanished, {{true, initialiser_}}});
  }
  total_steps_ = std::max(total_steps_, barrier->description().total_steps());
  if (barrier->description().local_steps().leased()) roster_.lease_steps();
  outbox_.events.emplace_back(job_event::Agreed{*barrier});
  agreed_ = std::move(barrier);
}

void Job::lose_absent_members() {
  for (const wire::Role role : {wire::SERVER, wire::WORKER}) {
    // A copy, since a loss changes the roster.
    for (Member* member : std::vector(roster_.of(role))) {
      if (member->is_awaited() && ended_processes_.contains(member->join.process()))
        lose(*member, JobNews::Kind::kVanished, kVanishedCause);
    }
  }
  const bool elastic = shutdown_.is_elastic() && shutdown_.can_regroup();
  for (const auto& [peer, silence] : silence_.review(awake_, elastic)) {
    if (Member& member = *roster_.find(peer); member.is_awaited()) {
      lose(member, JobNews::Kind::kSilent,
           fmt::format("has been silent for {:g} s: it is frozen, or cannot be reached.",
                       silence.count()));
    }
  }
}

void Job::review_progress() {
  // A program that saves its work after a signal has --stop-timeout for that.
  if (phase() != JobPhase::kRunning || draining()) return;
  const ProgressWatch::Findings findings = progress_.review(awake_);
  for (const std::string& warning : findings.warnings) outbox_.announce_lines("warning: ", warning);
  if (!findings.deadlock.empty()) return abort(findings.deadlock);
  if (!findings.standstill.empty())
    return shutdown_.abort(findings.standstill, JobNews{JobNews::Kind::kStuck, {}});
  for (const auto& [peer, cause] : findings.stuck) {
    if (!ended()) lose(*roster_.find(peer), JobNews::Kind::kStuck, cause);
  }
  if (!ended() && progress_.informed()) tell_of_slowness();
}

void Job::tell_of_slowness() {
  constexpr Seconds kPeriod{1};
  if (told_of_slowness_ && awake_ - *told_of_slowness_ < kPeriod) return;
  job_event::Slowed slowed;
  bool all_late = steps_ > config_.checkpoints.step();
  for (const Member* worker : roster_.active()) {
    all_late = all_late && awake_ > worker->pace.due;
    if (const Seconds length = progress_.awaited(*worker); length >= kPeriod)
      slowed.awaited.push_back({worker->rank, worker->join.host(), length});
  }
  std::ranges::stable_sort(slowed.awaited, std::greater(), &job_event::Slowed::Awaited::length);
  if (all_late || !slowed.awaited.empty()) {
    slowed.samples_per_second = speed();
    told_of_slowness_ = awake_;
  } else if (!std::exchange(told_of_slowness_, std::nullopt)) {
    return;
  }
  outbox_.events.emplace_back(std::move(slowed));
}

double Job::speed() const {
  double rate = 0;
  for (const Member* worker : roster_.active()) rate += worker->pace.rate_at(awake_);
  return short_of_workers() ? 0 : rate;
}

void Job::lose(Member& member, JobNews::Kind kind, const std::string& cause) {
  if (ended()) return shutdown_.release(member);
  if (member.stage != JoinStage::kMember) return admission_.refuse_joiner(member, "it " + cause);
  if (!member.is_worker()) return servers_.lose(member, kind, cause);
  if (leaves_interrupted(member)) return;
  const std::string event = fmt::format("{} {}", member.name(), cause);
  if (!shutdown_.survives_loss(member, kind, event)) return;
  ++workers_lost_;
  if (member.rank == initialiser_ && lost_initialiser_.empty()) lost_initialiser_ = event;
  outbox_.announce(fmt::format("warning: {} The job goes on without it.", event));
  drop(member, JobNews::Kind::kGaveUp, fmt::format("{}, which {}", kWentOnWithout, cause));
}

void Job::drop(Member& worker, JobNews::Kind news, const std::string& farewell) {
  const Member gone = worker;
  admission_.expel(worker, farewell);
  grants_.remove(gone.rank);
  news == JobNews::Kind::kDeparted ? regrouping_.let_go(gone) : regrouping_.lose(gone);
  outbox_.tell_launcher_of(gone, news);
  outbox_.events.emplace_back(job_event::Lost{gone});
  agree(barrier_.remove(gone.rank));
}

void Job::mend_broken_links() {
  while (const std::optional<BrokenLinks::Blame> blame = broken_links_.next_blame(awake_)) {
    Member& culprit = *blame->culprit;
    if (culprit.stage != JoinStage::kMember) {
      admission_.refuse_joiner(culprit, blame->failure.cause());
    } else if (culprit.is_worker()) {
      on_failure(culprit, blame->failure);
    } else if (!blame->failure.silent()) {
      lose(culprit, JobNews::Kind::kVanished, kVanishedCause);
    } else if (blame->reporter == &culprit) {
      lose(culprit, JobNews::Kind::kSilent,
           fmt::format("cannot reach server {}.", blame->failure.server()));
    } else {
      lose(culprit, JobNews::Kind::kSilent,
           fmt::format("cannot be reached by {}.", blame->reporter->name()));
    }
    if (ended()) return;
  }
}

void Job::advance() {
  servers_.dismiss_retired();
  shutdown_.dismiss_leavers(barrier_.open());
  if (agreed_ && !barrier_held_) release_barrier();
  admission_.advance_joiners();
  regroup_if_complete();
  if (phase() != JobPhase::kRunning) return;
  regrouping_.announce_step();
  grants_.grant_permits(regrouping_.called());
  if (const auto finish = shutdown_.finish_if_all_left()) servers_.orders().finish(*finish);
}

void Job::release_barrier() {
  wire::Barrier barrier = std::exchange(agreed_, std::nullopt).value();
  // Zeros cost nothing to send, so where any worker may be lost, all send them.
  const bool all_initialise = barrier.zeros() && config_.min_workers > 0;
  for (const Member* worker : roster_.active()) {
    const bool initialises = all_initialise || worker->rank == initialiser_;
    outbox_.to(worker->peer).mutable_release()->set_initialises(initialises);
  }
  admission_.require_of_joiners(std::move(barrier));
}

void Job::regroup_if_complete() {
  if (barrier_.open()) {
    for (const Member* worker : roster_.active()) {
      if (!worker->arrival) continue;
      fail("workers disagree.\n  {} regroups, but others are at a barrier or in init.",
           worker->name());
    }
  }
  if (!regrouping_.complete()) return;
  for (Member* worker : departures_.take_leavers(awake_)) {
    const std::string cause = describe_interruption(worker->departing);
    const std::string event =
        fmt::format("{} was {}, and has left between two steps.", worker->name(), cause);
    if (worker->rank == initialiser_ && lost_initialiser_.empty()) lost_initialiser_ = event;
    outbox_.announce(event);
    drop(*worker, JobNews::Kind::kDeparted,
         fmt::format("this worker was {} and has left the job", cause));
  }
  if (ended() || !shutdown_.may_regroup(admission_.has_joiners(), awake_)) return;
  admission_.enter_ready_joiners();
  if (!regrouping_.acknowledged(generation())) return;

  wire::Terms terms = regrouping_.conclude();
  if (!roster_.in_step()) grants_.settle(terms);
  steps_ = terms.step();
  terms.set_stop(stopping());
  shutdown_.regrouped();
  bool changed = !terms.lost().empty();
  for (const Member* worker : roster_.active()) {
    if (worker->stage != JoinStage::kEntering) continue;
    changed = true;
    ++workers_entered_;
    barrier_.add(worker->rank);
    outbox_.announce(worker->name() + " has joined.");
    outbox_.tell_launcher_of(*worker, JobNews::Kind::kEntered);
    outbox_.events.emplace_back(job_event::Entered{worker, terms.checkpoints_taken()});
  }
  if (changed && !terms.stop()) {
    outbox_.announce(fmt::format("Going on with {} from step {} (generation {}).",
                                 format_count(terms.members(), "worker"), terms.step(),
                                 terms.generation()));
  }
  outbox_.events.emplace_back(job_event::Regrouped{terms.checkpoints_taken()});
  regrouping_.release(terms);
  admission_.call_for_ready_joiners();
}

}  // namespace paceline
