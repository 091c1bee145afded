#pragma once

// A gradient's staleness is the number of updates that its chunk had between the worker's read of
// it and the gradient's turn. Among n async workers it averages n - 1, whatever their speeds.
//
// Optimizer::compensates_staleness makes n async updates act like one sync step with Nesterov's
// momentum, and keeps no more arrays than the rule itself:
//  - momentum decays as much in n updates as it otherwise would in one;
//  - a worker is sent the weights that momentum is about to reach;
//  - a gradient that is much later than the others counts for less.
// With one worker it changes nothing.

#include <cstdint>
#include <optional>

#include "common/tensor/optimizer.h"

namespace paceline {

// How far one worker is behind on one chunk.
class Lag {
 public:
  // The worker was sent the chunk as of this many updates.
  void read(std::uint64_t updates) { read_at_ = updates; }

  // The staleness of a gradient that meets the chunk after `updates`. None if the worker has never
  // read it.
  std::optional<std::uint64_t> measure(std::uint64_t updates, int workers);

  // How many updates ahead this worker's weights should be.
  double horizon(int workers) const;

 private:
  std::optional<std::uint64_t> read_at_;
  std::optional<float> usual_;
};

// The optimizer for each of `workers` updates. In all, a gradient moves the weights as far as it
// does under `optimizer`.
Optimizer spread_momentum(const Optimizer& optimizer, int workers);

// The factor, at most 1, for a gradient of this staleness.
float damping(const Optimizer& optimizer, std::uint64_t staleness, int workers);

}  // namespace paceline
