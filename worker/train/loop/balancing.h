#pragma once

#include <cstdint>

#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/position/balancer.h"
#include "worker/kvstore/position/step_clock.h"
#include "worker/nn/graph.h"
#include "worker/train/config/settings.h"

namespace paceline {

// The trainer's side of --balance 1: a Balancer with this worker's limits, times and store. The
// arguments outlive it. Before it is destroyed, the store must be done with its memory.
class Balancing {
 public:
  Balancing(const Flags& flags, const Settings& settings, const Graph& graph, KVStore& store);

  Balancer& balancer() { return balancer_; }

  // Before steps that follow a regroup. The time until now counts for no step.
  void start();

  // Once the devices have done that step.
  void end_step(std::uint64_t step);

 private:
  const Settings* settings_;
  KVStore* store_;
  Balancer balancer_;
  StepClock clock_;
};

}  // namespace paceline
