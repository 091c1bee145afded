#include "server/staleness.h"

#include <algorithm>
#include <cmath>

namespace paceline {

std::optional<std::uint64_t> Lag::measure(std::uint64_t updates, int workers) {
  if (!read_at_) return std::nullopt;
  const std::uint64_t staleness = updates - std::min(updates, *read_at_);
  // One long pause says little about the next gradient.
  const auto sample = static_cast<float>(std::min<std::uint64_t>(staleness, 4ULL * workers));
  const float before = usual_.value_or(static_cast<float>(workers - 1));
  usual_ = before + (sample - before) / 4;
  return staleness;
}

// Once for the delay itself, and once more as Nesterov's step ahead. On a quadratic with momentum
// 0.9, the second nearly doubles the largest stable rate.
double Lag::horizon(int workers) const {
  return 2.0 * usual_.value_or(static_cast<float>(workers - 1));
}

Optimizer spread_momentum(const Optimizer& optimizer, int workers) {
  Optimizer spread = optimizer;
  const auto root = [&](float kept) {
    const auto result = static_cast<float>(std::pow(double{kept}, 1.0 / workers));
    return kept > 0 && result < 1 ? result : kept;
  };
  if (is_adam(optimizer.rule)) {
    spread.beta1 = root(optimizer.beta1);
  } else if (optimizer.rule == UpdateRule::kSgd || optimizer.rule == UpdateRule::kNag) {
    spread.momentum = root(optimizer.momentum);
    if (spread.momentum != optimizer.momentum) {
      spread.learning_rate *= (1 - spread.momentum) / (1 - optimizer.momentum);
    }
  }
  return spread;
}

float damping(const Optimizer& optimizer, std::uint64_t staleness, int workers) {
  if (!takes_gradient(optimizer.rule)) return 1;
  constexpr double kTolerated = 1.5;  // times the mean, so that mere jitter costs nothing
  return static_cast<float>(
      std::min(1.0, kTolerated * workers / static_cast<double>(staleness + 1)));
}

}  // namespace paceline
