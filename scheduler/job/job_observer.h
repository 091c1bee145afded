#pragma once

#include <cstdint>
#include <string>

#include "common/base/clock.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "scheduler/job/roster.h"

namespace paceline {

// Hears what a job learns, and by itself ignores it. An Error from it fails the job.
class JobObserver {
 public:
  virtual ~JobObserver() = default;

  virtual void started(const Roster& /*roster*/) {}
  // The message of the worker with the lowest rank, when a barrier ends.
  virtual void agreed(const wire::Barrier& /*barrier*/) {}
  // Steps, epochs and validations from workers; weights and a last report from servers.
  virtual void reported(const Member& /*member*/, const Packet<wire::ToScheduler>& /*packet*/,
                        Time /*now*/) {}
  // From workers that take part, and from servers.
  virtual void accounted(const Member& /*member*/, const Packet<wire::ToScheduler>& /*packet*/,
                         Time /*now*/) {}

  // The job goes on without a worker that took part. Its rank may go to a joiner.
  virtual void lost(const Member& /*worker*/, Time /*now*/) {}
  // A joiner takes part from `step` on. `regrouped` follows.
  virtual void entered(const Member& /*worker*/, std::uint64_t /*step*/, Time /*now*/) {}
  // Just before the workers get their terms, which need not differ from the last.
  virtual void regrouped(const wire::Terms& /*terms*/, Time /*now*/) {}
  // A line for the user, about workers that come and go.
  virtual void announce(const std::string& /*line*/) {}
};

}  // namespace paceline
