#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/kvstore/position/step_plan.h"
#include "worker/train/config/flags.h"
#include "worker/train/config/schedule.h"

namespace paceline {

// What the usual rate and momentum depend on.
struct RateBasis {
  std::string network;
  std::uint64_t batch = 0;  // samples in one update
  int concurrent = 1;       // gradients under way at once: the workers, in async mode
  bool two_bit = false;
  int local_workers = 0;  // that take local steps; `batch` is then one worker's

  double samples_at_once() const { return static_cast<double>(batch) * concurrent; }
};

// Whether the network is one of those made for MNIST-sized images.
bool is_small_network(const std::string& network);

// Servers make n concurrent updates act like one sync step on all their samples. So momentum is the
// usual one, and each update gets 1/n of that step's rate.
float usual_momentum(const RateBasis& basis);

// Throws UsageError if the flags ask for two schedules at once.
Schedule choose_schedule(const Flags& flags, const RateBasis& basis, const StepPlan& plan);

// A warning if the optimizer is known to suffer from the compression.
std::optional<std::string> compression_warning(const Flags& flags);

// A warning if --lr is far from the usual rate.
std::optional<std::string> rate_warning(const Flags& flags, const RateBasis& basis);

}  // namespace paceline
