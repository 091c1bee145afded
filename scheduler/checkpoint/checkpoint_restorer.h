#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "scheduler/checkpoint/checkpoint.h"
#include "scheduler/job/job.h"

namespace paceline {

// Hands saved state to the members, a few parts at a time, so that no queue grows long enough to
// hold up a heartbeat.
class CheckpointRestorer {
 public:
  // The weights and optimizer state of `chunks`. `number` is the key's in this job.
  void add_state(wire::Role role, int rank, std::uint32_t number, const KeyState& key,
                 std::span<const std::uint32_t> chunks);
  void add_residual(int worker, std::uint32_t number, const ChunkedArray& residual);

  // Throws StrayMessage if the member owes no answer.
  void applied(wire::Role role, int rank);
  void forget(wire::Role role, int rank) { lanes_.erase({role, rank}); }

  bool done() const { return lanes_.empty(); }

  // Appends what may be sent now.
  void release(std::vector<CheckpointOrder>& orders);

 private:
  struct Lane {
    std::deque<CheckpointOrder> unsent;
    int unanswered = 0;
  };

  CheckpointOrder& add_order(wire::Role role, int rank, std::uint32_t number);

  std::map<std::pair<wire::Role, int>, Lane> lanes_;
};

}  // namespace paceline
