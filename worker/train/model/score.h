#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/kvstore/reports.h"
#include "worker/train/config/flags.h"

namespace paceline {

// Sums over some samples.
struct Score {
  std::uint64_t samples = 0;
  double loss = 0;
  std::uint64_t top_1 = 0;
  std::uint64_t top_k = 0;

  Score& operator+=(const Score& other) {
    samples += other.samples;
    loss += other.loss;
    top_1 += other.top_1;
    top_k += other.top_k;
    return *this;
  }
};

// Those that the flags ask for. A paced device has none.
inline std::vector<Metric> metrics_of(const Score& score, const Flags& flags) {
  if (flags.paced_rate) return {};
  std::vector<Metric> metrics{{"accuracy", static_cast<double>(score.top_1)}};
  if (flags.top_k > 0) {
    metrics.push_back(
        {"top_k_accuracy_" + std::to_string(flags.top_k), static_cast<double>(score.top_k)});
  }
  metrics.push_back({"cross-entropy", score.loss});
  if (flags.nll_loss) metrics.push_back({"nll-loss", score.loss});
  return metrics;
}

}  // namespace paceline
