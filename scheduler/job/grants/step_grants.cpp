#include "scheduler/job/grants/step_grants.h"

#include <algorithm>
#include <optional>

namespace paceline {

void StepGrants::on_request(const Member& worker, const wire::LeaseRequest& request) {
  leased_ = true;
  wire::Lease& lease = *outbox_->to(worker.peer).mutable_lease();
  if (!request.has_limit()) return lease.set_number(leases_.take_untracked());
  Leases::Speeds speeds{.own = worker.pace.rate()};
  for (const Member* other : roster_->active()) {
    if (other->arrival) continue;  // it takes no more before the regroup
    speeds.fastest = std::max(speeds.fastest, other->pace.rate());
    speeds.total += other->pace.rate();
  }
  const std::optional<std::uint64_t> batch = leases_.take(worker.rank, request.limit(), speeds);
  lease.set_number(batch.value_or(0));
  lease.set_none(!batch);
}

void StepGrants::on_arrival(const Member& worker, const wire::Arrival& arrival) {
  gate_.remove(worker.rank);
  if (arrival.has_next_lease() && !leased_) {
    leases_.start(arrival.next_lease(),
                  {arrival.open_leases().begin(), arrival.open_leases().end()});
  }
}

void StepGrants::remove(int worker) {
  leases_.take_back(worker);
  gate_.remove(worker);
}

void StepGrants::grant_permits(bool regroup_called) {
  const auto answer = [&](int rank, bool granted) {
    outbox_->to(roster_->find(wire::WORKER, rank)->peer).mutable_permit()->set_granted(granted);
  };
  // A lost worker's last pushes may land until the regroup, so nothing begins before that.
  if (regroup_called) {
    for (const int rank : gate_.turn_away()) answer(rank, false);
  }
  while (const std::optional<int> rank = gate_.admit()) answer(*rank, true);
}

}  // namespace paceline
