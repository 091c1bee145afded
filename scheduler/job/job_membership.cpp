// The part of Job that goes on without lost workers, and changes the membership at regroups.

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "scheduler/job/job.h"

namespace paceline {

void Job::remove_worker(Member& worker, const std::string& farewell) {
  const std::string peer = worker.peer;
  wire::Stop& stop = *outbox_.to(peer).mutable_stop();
  stop.set_error(farewell);
  stop.set_own_fault(true);
  stop.set_given_up(true);
  given_up_.insert(peer);
  auditions_.erase(peer);
  signalled_.erase(peer);
  roster_.remove(peer, roster_.mode());
  regrouping_.publish_membership();
}

void Job::lose(Member& member, JobNews::Kind kind, const std::string& cause) {
  if (member.is_worker() && member.stage != JoinStage::kMember) {
    return refuse_joiner(member, "it " + cause);
  }
  const Member lost = member;
  const std::string event = fmt::format("{} {}", lost.name(), cause);
  const auto took_part = [&](const Member* worker) {
    return worker != &member && worker->stage == JoinStage::kMember;
  };
  const bool survivable = lost.is_worker() && config_.min_workers > 0 && phase_ == Phase::kRunning;
  if (!survivable || std::ranges::none_of(roster_.of(wire::WORKER), took_part)) {
    if (kind == JobNews::Kind::kSilent) silent_peer_ = lost.peer;
    member_at_fault_ = kind != JobNews::Kind::kSilent;
    too_few_ = survivable;
    if (!survivable) losses_.clear();
    losses_.push_back(fault_of(lost, kind));
    return end_with(survivable ? event + "\n  It was the job's last worker." : event, losses_);
  }
  remove_worker(member, "the job went on without this worker, which " + cause);
  ++workers_lost_;
  losses_.push_back(fault_of(lost, kind));
  if (lost.rank == 0 && lost_initialiser_.empty()) lost_initialiser_ = event;
  news_.push_back({JobNews::Kind::kGaveUp, {{true, lost.rank}}});
  leases_.take_back(lost.rank);
  gate_.remove(lost.rank);
  regrouping_.lose(lost);
  hooks_->worker_lost(lost.rank);
  observer_->announce(fmt::format("warning: {} The job goes on without it.", event));
  observer_->lost(lost, now_);
  agree(barrier_.remove(lost.rank));
}

void Job::arrive(Member& worker, const wire::Arrival& arrival) {
  if (worker.arrival) fail<StrayMessage>("it is already at a regroup");
  stepping_ = true;
  worker.arrival = arrival;
  gate_.remove(worker.rank);
  if (arrival.has_next_lease() && !leased_) {
    leases_.start(arrival.next_lease(),
                  {arrival.open_leases().begin(), arrival.open_leases().end()});
  }
}

// Those that have left are done, and not missed.
bool Job::has_enough_workers() {
  const auto present = std::ranges::count_if(roster_.of(wire::WORKER), [](const Member* worker) {
    return !worker->is_joiner() || worker->arrival;
  });
  if (present >= config_.min_workers || stopping()) {
    short_since_.reset();
    return true;
  }
  const std::string shortage = fmt::format("the job has {}, and --min-workers is {}",
                                           format_count(present, "worker"), config_.min_workers);
  if (!short_since_) {
    short_since_ = awake_;
    observer_->announce(fmt::format("warning: {}. It waits {:g} s for another to join.", shortage,
                                    config_.rejoin_timeout.count()));
  }
  // A joiner that has begun to get ready has as long again to finish.
  if (awake_ - *short_since_ < config_.rejoin_timeout * (auditions_.empty() ? 1 : 2)) return false;
  too_few_ = true;
  stop_after_checkpoint(
      fmt::format("{}. No other joined within {:g} s.", shortage, config_.rejoin_timeout.count()));
  return !ended();
}

void Job::regroup_if_complete() {
  if (barrier_.open()) {
    const std::vector<Member*> workers = roster_.active();
    const auto arrived = [](const Member* worker) { return worker->arrival.has_value(); };
    const auto found = std::ranges::find_if(workers, arrived);
    if (found != workers.end()) {
      fail("workers disagree.\n  {} regroups, but others are at a barrier or in init.",
           (*found)->name());
    }
  }
  if (!regrouping_.complete() || !has_enough_workers()) return;
  // No round is open now, so the servers can begin to wait for those who are ready.
  const auto enters = [&](const auto& entry) {
    Member& joiner = *roster_.find(entry.first);
    if (!joiner.arrival || stopping() || !first_to_leave_.empty()) return false;
    joiner.stage = JoinStage::kEntering;
    return true;
  };
  if (std::erase_if(auditions_, enters) > 0) regrouping_.publish_membership();
  if (!regrouping_.acknowledged(generation())) return;

  wire::Terms terms = regrouping_.conclude();
  if (roster_.mode() == wire::ASYNC) leases_.settle(terms);
  steps_ = terms.step();
  terms.set_stop(stopping());
  stop_ordered_ = stopping();
  hooks_->regrouped(terms.checkpoints_taken());
  bool changed = !terms.lost().empty();
  for (const Member* worker : roster_.active()) {
    if (worker->stage != JoinStage::kEntering) continue;
    changed = true;
    ++workers_entered_;
    barrier_.add(worker->rank);
    hooks_->worker_entered(worker->rank, terms.checkpoints_taken());
    observer_->announce(worker->name() + " has joined.");
    observer_->entered(*worker, terms.step(), now_);
  }
  if (changed && !terms.stop()) {
    observer_->announce(fmt::format("Going on with {} from step {} (generation {}).",
                                    format_count(terms.members(), "worker"), terms.step(),
                                    terms.generation()));
  }
  observer_->regrouped(terms, now_);
  regrouping_.release(terms);
  if (!too_few_) losses_.clear();
}

}  // namespace paceline
