#pragma once

#include <cstdint>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/control.pb.h"

namespace paceline {

// A message for one member, which the job stamps and sends unless that member has gone.
struct CheckpointOrder {
  wire::Role role = wire::WORKER;
  int rank = 0;
  wire::CheckpointPart part;
  std::vector<Payload> payloads;
};

// The part that checkpoints play in a job; by itself, none. An Error from it fails the job.
class CheckpointHooks {
 public:
  virtual ~CheckpointHooks() = default;

  // For every welcome.
  virtual wire::CheckpointTerms terms() const { return {}; }

  // The worker takes part in every checkpoint after number `taken`, which is 0 at the start.
  virtual void worker_entered(int /*rank*/, std::uint64_t /*taken*/) {}
  // It has left, and nothing more will come from it.
  virtual void worker_gone(int /*rank*/) {}
  virtual void worker_lost(int rank) { worker_gone(rank); }
  // The workers have been told of all who are lost, after checkpoint number `taken`. Until then
  // their state does not owe the samples of those, so their checkpoints are not kept.
  virtual void regrouped(std::uint64_t /*taken*/) {}

  // Worker 0's message, when all have arrived at a barrier.
  virtual void agreed(const wire::Barrier& /*barrier*/) {}
  // While this holds, the job keeps back the barrier's release. Only a message or the loss of a
  // worker can end it.
  virtual bool restoring() const { return false; }

  // Every message with a CheckpointPart, from any member that has been welcomed.
  virtual void receive(wire::Role /*role*/, int /*rank*/,
                       const Packet<wire::ToScheduler>& /*packet*/) {
    throw StrayMessage("this job takes no checkpoints");
  }

  // Does not throw.
  virtual std::vector<CheckpointOrder> take_orders() { return {}; }
};

}  // namespace paceline
