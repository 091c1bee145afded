#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "proto/control.pb.h"
#include "scheduler/checkpoint/checkpoint.h"

namespace paceline {

// Puts one checkpoint together from its parts, in whatever order the members send them.
class CheckpointGathering {
 public:
  // `blank` has the job's keys with no values, and `layout` outlives this.
  CheckpointGathering(Checkpoint blank, const ChunkLayout& layout);

  // Throws Error for a part that does not fit.
  void add(wire::Role role, int rank, const wire::CheckpointPart& part,
           const std::vector<Payload>& payloads);

  bool began(int worker) const { return began_.contains(worker); }
  bool finished(int worker) const { return finished_.contains(worker); }
  bool servers_finished() const { return std::ssize(servers_) == layout_->servers(); }
  bool has_step() const { return !finished_.empty(); }

  // Throws Error if some weights never came.
  Checkpoint take();

 private:
  void add_states(wire::Role role, int rank, const wire::ChunkStates& states,
                  const std::vector<Payload>& payloads);
  void finish(int worker, const wire::CheckpointPart& part);

  Checkpoint checkpoint_;
  const ChunkLayout* layout_;
  std::set<std::uint32_t> resident_;  // keys whose state a worker has, and the servers have not
  std::set<int> began_;
  std::set<int> finished_;
  std::set<int> servers_;
};

}  // namespace paceline
