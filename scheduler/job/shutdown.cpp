// The part of Job that deals with errors, signals and the end of the work.

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/base/error.h"
#include "common/program/program.h"
#include "scheduler/job/job.h"

namespace paceline {
namespace {

// When a whole job is told to end, its members hear that within this time of each other.
constexpr Seconds kSignalSpread{0.5};

}  // namespace

// A worker's error may be its host's alone, as a fault of its GPU is. One that all meet takes the
// workers that can be spared, and then ends the job.
bool Job::outlasts(const Member& member, const wire::Failure& failure) const {
  if (!member.is_worker() || config_.min_workers == 0 || phase_ != Phase::kRunning) return false;
  // Before its first step, a joiner is not missed, and any other's error is most likely the job's.
  const bool spare = member.pace.step == 0 ? member.joined_late()
                                           : std::ssize(roster_.active()) > config_.min_workers;
  if (!spare || stopping()) return false;
  if (!failure.has_server()) return true;
  // A server that has closed a link is most likely dead, and one that we miss too is at fault.
  const std::vector<Member*>& servers = roster_.of(wire::SERVER);
  return failure.silent() && failure.server() < servers.size() &&
         awake_ - servers[failure.server()]->heard < config_.timeout / 2;
}

void Job::hear_failure(Member& member, const wire::Failure& failure) {
  if (outlasts(member, failure)) {
    const std::string_view cause = failure.cause();
    std::string_view summary = cause.substr(0, cause.find('\n'));
    if (summary.ends_with('.')) summary.remove_suffix(1);
    return lose(member, JobNews::Kind::kVanished, fmt::format("failed: {}.", summary));
  }
  Fault fault = fault_of(member, JobNews::Kind::kReported);
  if (failure.has_server() && std::cmp_less(failure.server(), config_.servers)) {
    fault = {failure.silent() ? JobNews::Kind::kSilent : JobNews::Kind::kVanished, wire::SERVER,
             static_cast<int>(failure.server())};
  }
  member_at_fault_ = true;
  end_with(fmt::format("{}: {}", member.name(), failure.cause()), {fault});
}

void Job::hear_stop_request(Member& member, int signal) {
  // One host may be taken away, as a spot instance is, from a job that can do without it. And
  // whoever has lent the job a worker may take that back.
  const bool for_it_alone = signal == SIGTERM || signal == SIGHUP || member.joined_late();
  if (for_it_alone && member.is_worker() && config_.min_workers > 0 && phase_ == Phase::kRunning) {
    signalled_.emplace(member.peer, Signal{signal, awake_});
  } else {
    request_stop(signal);
  }
}

void Job::heed_signalled_workers() {
  const auto due = std::ranges::find_if(
      signalled_, [&](const auto& entry) { return awake_ - entry.second.heard >= kSignalSpread; });
  if (ended() || stopping() || due == signalled_.end()) return;
  if (std::ssize(roster_.active()) - std::ssize(signalled_) < config_.min_workers) {
    return request_stop(due->second.number);
  }
  for (const auto& [peer, signal] : std::exchange(signalled_, {})) {
    Member& worker = *roster_.find(peer);
    if (ended() || worker.left) continue;
    lose(worker, JobNews::Kind::kVanished,
         fmt::format("was {}.", describe_interruption(signal.number)));
  }
}

void Job::stop_after_checkpoint(const std::string& cause) {
  if (stopping()) return;
  stop_cause_ = cause;
  stop_requested_ = awake_;
  if (phase_ == Phase::kRunning && stepping_ && hooks_->terms().enabled()) {
    regrouping_.call_to_stop();
  } else {
    end_with(cause, too_few_ ? losses_ : std::vector<Fault>());
  }
}

void Job::leave(Member& worker, const wire::Leave& leave) {
  worker.left = true;
  if (first_to_leave_.empty()) first_to_leave_ = worker.name();
  save_model_ = save_model_ || (leave.save_model() && !stop_ordered_);
  leases_.take_back(worker.rank);
  gate_.remove(worker.rank);
  hooks_->worker_gone(worker.rank);
  // After a stop, all hear the cause together.
  if (!stop_ordered_) dismiss(worker);
  for (const Member* server : roster_.of(wire::SERVER)) {
    outbox_.to(server->peer).mutable_worker_left()->set_rank(worker.rank);
  }
}

void Job::finish_if_all_left() {
  if (first_to_leave_.empty() || !roster_.active().empty()) return;
  if (stop_ordered_) return end_with(stop_cause_, too_few_ ? losses_ : std::vector<Fault>());
  phase_ = Phase::kFinishing;
  for (Member* joiner : roster_.of(wire::WORKER)) dismiss(*joiner);
  for (const Member* server : roster_.of(wire::SERVER)) {
    outbox_.to(server->peer).mutable_finish()->set_send_weights(save_model_);
  }
}

void Job::end_with(const std::string& error, const std::vector<Fault>& at_fault) {
  if (ended()) return;
  phase_ = Phase::kFailed;
  error_ = error;
  if (!at_fault.empty()) news_.push_back(news_of(at_fault, too_few_));
  for (auto& [peer, member] : roster_.all()) dismiss(member);
}

void Job::dismiss(Member& member) {
  if (std::exchange(member.dismissed, true)) return;
  wire::Stop& stop = *outbox_.to(member.peer).mutable_stop();
  stop.set_error(error_);
  if (!error_.empty()) stop.set_signal(stop_signal_);
}

}  // namespace paceline
