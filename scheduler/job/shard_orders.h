#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "scheduler/job/shard_placement.h"

namespace paceline {

// Sends orders to whichever server is a shard's primary, and again to the next if that one has not
// carried them out. The arguments outlive it.
class ShardOrders {
 public:
  ShardOrders(const ShardPlacement& placement, Outbox& outbox)
      : placement_(placement), outbox_(outbox) {}

  void send(int shard, const wire::CheckpointPart& part, std::vector<Payload> payloads);
  // Not repeated.
  void read_rows(int shard, wire::TableRequests requests);
  // To every shard, as soon as it is not held.
  void finish(const wire::Finish& finish);
  void hold_finish(bool held);

  // A message of the shard's present primary.
  void on_answer(int shard, const wire::ToScheduler& message);
  void on_new_epoch(int shard);

  bool all_reported() const { return finish_ && unreported_.empty(); }

 private:
  // Null if the primary has been dismissed.
  wire::ToMember* to(int shard);
  void transmit(int shard, const Packet<wire::CheckpointPart>& packet);
  void send_finish(int shard);

  const ShardPlacement& placement_;
  Outbox& outbox_;
  std::map<int, std::deque<Packet<wire::CheckpointPart>>> unapplied_;  // by shard
  bool holds_finish_ = false;
  std::optional<wire::Finish> held_finish_;
  std::optional<wire::Finish> finish_;
  std::set<int> unreported_;
};

}  // namespace paceline
