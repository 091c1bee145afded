#pragma once

#include <string>

#include "scheduler/job/admission.h"
#include "scheduler/job/shard_orders.h"
#include "scheduler/job/shutdown.h"

namespace paceline {

// The job's dealings with its servers: what they say of their shards, and the failover when one is
// lost or leaves. The arguments outlive it.
class JobServers {
 public:
  JobServers(const JobConfig& config, const Roster& roster, Outbox& outbox, Shutdown& shutdown,
             Admission& admission, ShardPlacement& shards)
      : config_(config),
        roster_(roster),
        outbox_(outbox),
        shutdown_(shutdown),
        admission_(admission),
        shards_(shards) {}

  ShardOrders& orders() { return orders_; }

  // A message about a shard. Throws StrayMessage if it is out of turn.
  void on_message(Member& server, Packet<wire::ToScheduler>& packet);
  // Stops the job after a last checkpoint, if its program takes one and there is time for that.
  void on_memory_shortage(const Member& server, const wire::MemoryShortage& shortage, Seconds now);
  // Ends the job, unless every shard has a whole copy elsewhere.
  void lose(Member& server, JobNews::Kind kind, const std::string& cause);
  // Lets those go that were to leave, and hold nothing any more.
  void dismiss_retired();

  // Whether the member is a server that serves no worker. Its errors, such as too little memory for
  // a copy, are then its own, and not the job's.
  bool only_backs_up(const Member& member) const;

 private:
  void on_shard_state(Member& server, Packet<wire::ToScheduler>& packet);

  const JobConfig& config_;
  const Roster& roster_;
  Outbox& outbox_;
  Shutdown& shutdown_;
  Admission& admission_;
  ShardPlacement& shards_;
  ShardOrders orders_{shards_, outbox_};
};

}  // namespace paceline
