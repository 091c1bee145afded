#pragma once

// The figures of local steps that the workers, the verdict and `paceline plan` all go by.

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/tensor/codec.h"

namespace paceline {

constexpr double bytes_per_element(Coding coding) {
  constexpr std::uint64_t kMany = 1 << 16;
  return static_cast<double>(coded_words(coding, kMany) * sizeof(float)) / kMany;
}

// Into how many fragments a model is cut for a period, and the steps that each has to come back.
constexpr std::uint64_t usual_fragments(std::uint64_t period) {
  return std::min(period, std::clamp<std::uint64_t>(period / 5, 4, 16));
}
constexpr std::uint64_t usual_delay(std::uint64_t period, std::uint64_t fragments) {
  return std::min(period / fragments, period / 4);
}

// Local steps change the mathematics, so they are advised only where, with every other remedy, a
// step's exchange would still take this many times as long as its computing.
inline constexpr double kLinkTooSlowForSync = 2;

// The shortest round period with which an exchange of the whole model leaves its link half idle. A
// longer one than necessary costs accuracy, and so does one below 20, which can have little outer
// momentum.
inline std::uint64_t fitting_local_steps(double exchange_seconds, double step_seconds) {
  constexpr std::array<std::uint64_t, 8> kPeriods{20, 30, 50, 100, 200, 300, 500, 1000};
  const auto fits = [&](std::uint64_t period) {
    return 2 * exchange_seconds <= static_cast<double>(period) * step_seconds;
  };
  return *std::find_if(kPeriods.begin(), kPeriods.end() - 1, fits);
}

}  // namespace paceline
