#pragma once

#include "scheduler/job/effects.h"
#include "scheduler/job/grants/leases.h"
#include "scheduler/job/grants/staleness_gate.h"

namespace paceline {

// Answers workers that have no step in common: which batch each takes, and when it may begin. The
// arguments outlive it.
class StepGrants {
 public:
  StepGrants(const Roster& roster, Outbox& outbox) : roster_(&roster), outbox_(&outbox) {}

  // The job goes on from `step`, unless a worker's first arrival says more.
  void start(std::uint64_t step) { leases_.start(step); }

  void on_request(const Member& worker, const wire::LeaseRequest& request);
  void on_request(const Member& worker, const wire::PermitRequest& request) {
    gate_.ask(worker.rank, request.max_staleness());
  }
  void on_step(const Member& worker, std::uint64_t step) { leases_.finish(worker.rank, step); }
  void on_arrival(const Member& worker, const wire::Arrival& arrival);
  // It has left, or is lost.
  void remove(int worker);

  // Answers the requests for permits that can be. None is granted while a regroup is called.
  void grant_permits(bool regroup_called);

  // At a regroup: takes back every batch, and puts what is left to do into `terms`.
  void settle(wire::Terms& terms) { leases_.settle(terms); }

  const Leases& leases() const { return leases_; }
  const StalenessGate& gate() const { return gate_; }

 private:
  const Roster* roster_;
  Outbox* outbox_;
  Leases leases_;
  StalenessGate gate_;
  bool leased_ = false;  // a worker has asked for a lease
};

}  // namespace paceline
