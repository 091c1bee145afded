#include "scheduler/job/regrouping.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"

namespace paceline {

void Regrouping::start(std::uint64_t step) {
  acknowledged_.assign(roster_->of(wire::SERVER).size(), outbox_->stamp.generation());
  published_ = list_workers();
  share_out(step);
}

void Regrouping::share_out(std::uint64_t step) {
  first_step_ = step;
  shares_.clear();
  members_ = 0;
  for (const Member* worker : roster_->active()) shares_[worker->rank] = {members_++, step};
}

void Regrouping::call() {
  if (std::exchange(called_, true)) return;
  step_ = 0;
  announced_ = false;
  // Workers that have no step in common each arrive in place of their next.
  if (!roster_->in_step()) return;
  ++holds_;
  for (const Member* worker : roster_->active()) {
    if (worker->stage != JoinStage::kMember) continue;
    unanswered_.insert(worker->rank);
    outbox_->to(worker->peer).mutable_hold()->set_number(holds_);
  }
}

void Regrouping::call_to_stop() {
  call();
  to_stop_ = true;
  announced_ = false;
}

bool Regrouping::call_for_checkpoint(std::uint64_t steps) {
  const bool sync = roster_->in_step();
  if (!sync && reports_steps_ && steps <= first_step_) return false;
  if (!called_) {
    call();
    if (sync) step_ = first_step_ + 1;
  }
  for_checkpoint_ = true;
  return true;
}

void Regrouping::on_held(const Member& worker, const wire::Held& held) {
  // A regroup that the workers came to by themselves may have overtaken the call.
  if (held.number() != holds_ || unanswered_.erase(worker.rank) == 0) return;
  step_ = std::max(step_, held.step());
}

void Regrouping::announce_step() {
  if (!called_ || announced_) return;
  const std::vector<Member*> workers = roster_->active();
  const auto silent = [&](const Member* worker) { return unanswered_.contains(worker->rank); };
  if (std::ranges::any_of(workers, silent)) return;
  for (const Member* worker : workers) {
    if (worker->stage != JoinStage::kMember) continue;
    wire::Regroup& order = *outbox_->to(worker->peer).mutable_regroup();
    order.set_step(step_);
    order.set_to_stop(to_stop_);
  }
  announced_ = true;
}

void Regrouping::on_report(const Member& worker, const wire::ToScheduler& report) {
  const auto found = shares_.find(worker.rank);
  if (found == shares_.end()) return;
  Share& share = found->second;
  if (report.has_step()) {
    reports_steps_ = true;
    share.first_unreported = std::max(share.first_unreported, report.step().step() + 1);
  }
  if (report.has_validation()) validated_ = share.validated = true;
}

void Regrouping::lose(const Member& worker) {
  const auto share = shares_.extract(worker.rank);
  if (!share) return;  // it was only about to enter
  wire::Terms::Debt& debt = debts_.emplace_back();
  debt.set_rank(worker.rank);
  debt.set_place(share.mapped().place);
  debt.set_first_step(share.mapped().first_unreported);
  lost_unvalidated_ = lost_unvalidated_ || !share.mapped().validated;
  call();
}

void Regrouping::let_go(const Member& worker) {
  shares_.at(worker.rank).first_unreported = worker.arrival->step();
  lose(worker);
}

wire::Membership Regrouping::list_workers() const {
  wire::Membership membership;
  for (const Member* worker : roster_->of(wire::WORKER)) {
    wire::Membership::Worker& listed = *membership.add_workers();
    listed.set_rank(worker->rank);
    listed.set_since(worker->since);
    listed.set_joining(worker->is_joiner());
  }
  return membership;
}

void Regrouping::publish_membership() {
  outbox_->stamp.set_generation(outbox_->stamp.generation() + 1);
  if (withheld_) return;
  published_ = list_workers();
  for (const Member* server : roster_->of(wire::SERVER)) {
    *outbox_->to(server->peer).mutable_membership() = published_;
  }
}

wire::Membership Regrouping::introduce(const Member& server) {
  // What is withheld is acknowledged by nobody.
  acknowledged_[server.rank] = withheld_ ? 0 : outbox_->stamp.generation();
  wire::Membership membership = published_;
  for (wire::Membership::Worker& listed : *membership.mutable_workers()) {
    const Member* worker = roster_->find(wire::WORKER, static_cast<int>(listed.rank()));
    listed.set_left(worker != nullptr && worker->left);
  }
  return membership;
}

void Regrouping::withhold_membership(bool withheld) {
  if (std::exchange(withheld_, withheld) && !withheld) publish_membership();
}

void Regrouping::on_ack(const Member& server, const wire::MembershipAck& ack) {
  acknowledged_[server.rank] = ack.generation();
}

bool Regrouping::acknowledged(std::uint64_t generation) const {
  return std::ranges::all_of(roster_->of(wire::SERVER), [&](const Member* server) {
    return acknowledged_[server->rank] >= generation;
  });
}

bool Regrouping::complete() const {
  const Member* first = nullptr;
  for (const Member* worker : roster_->of(wire::WORKER)) {
    if (!worker->is_active() || !shares_.contains(worker->rank)) continue;
    if (!worker->arrival) return false;
    if (first == nullptr) first = worker;
    if (roster_->in_step() && worker->arrival->step() != first->arrival->step()) {
      fail("workers disagree.\n  {} regroups at step {}, but\n  {} at step {}.", first->name(),
           first->arrival->step(), worker->name(), worker->arrival->step());
    }
  }
  return first != nullptr;
}

wire::Terms Regrouping::conclude() {
  const std::vector<Member*> workers = roster_->active();
  const auto took_part = [&](const Member* worker) { return shares_.contains(worker->rank); };
  const wire::Arrival& first = *(*std::ranges::find_if(workers, took_part))->arrival;
  wire::Terms terms;
  terms.set_generation(outbox_->stamp.generation());
  terms.set_step(first.step());
  terms.set_members(workers.size());
  terms.set_members_before(members_);
  terms.set_program_state(first.program_state());
  terms.set_checkpoints_taken(first.checkpoints_taken());
  terms.set_checkpoint(std::exchange(for_checkpoint_, false));
  // A stop may cut a validation short for some workers only.
  const auto unvalidated = [](const auto& entry) { return !entry.second.validated; };
  const bool cut_short = to_stop_ && std::ranges::any_of(shares_, unvalidated);
  terms.set_repeat_validation(validated_ && (lost_unvalidated_ || cut_short));
  for (wire::Terms::Debt& debt : std::exchange(debts_, {})) {
    debt.set_first_step(std::min(debt.first_step(), first.step()));
    *terms.add_lost() = debt;
  }
  called_ = validated_ = lost_unvalidated_ = false;
  unanswered_.clear();
  return terms;
}

void Regrouping::release(const wire::Terms& terms) {
  int place = 0;
  for (Member* worker : roster_->active()) {
    worker->arrival.reset();
    wire::Terms& own = *outbox_->to(worker->peer).mutable_terms() = terms;
    own.set_place(place++);
    own.set_joined(worker->stage == JoinStage::kEntering);
    if (!own.joined()) own.clear_program_state();
    worker->stage = JoinStage::kMember;
  }
  share_out(terms.step());
}

}  // namespace paceline
