#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/train/config/flags.h"

namespace paceline {

// Published recipes give their rate for this batch. Larger ones scale it, and need a warm-up.
inline constexpr double kReferenceBatch = 256;

// What the usual rate and momentum depend on.
struct RateBasis {
  std::string network;
  std::uint64_t batch = 0;  // samples in one update
  int concurrent = 1;       // gradients under way at once: the workers, in async mode
  bool two_bit = false;

  double samples_at_once() const { return static_cast<double>(batch) * concurrent; }
};

// Whether the network is one of those made for MNIST-sized images.
bool is_small_network(const std::string& network);

// Servers make n concurrent updates act like one sync step on all their samples. So momentum is the
// usual one, and each update gets 1/n of that step's rate.
float usual_momentum(const RateBasis& basis);
double usual_rate(const Flags& flags, const RateBasis& basis);

// A warning if the optimizer is known to suffer from the compression.
std::optional<std::string> compression_warning(const Flags& flags);

// A warning if --lr is far from the usual rate.
std::optional<std::string> rate_warning(const Flags& flags, const RateBasis& basis);

}  // namespace paceline
