#pragma once

#include <algorithm>
#include <cstdint>

#include "common/base/clock.h"

namespace paceline {

// How often a member sends an account. Those of links grow with the square of the job, so a large
// job sends fewer.
inline Seconds account_period(int workers) { return Seconds(std::max(0.2, 0.02 * workers)); }

// How many spans each member adds to a trace, so that the whole still opens in a browser.
inline std::uint64_t span_budget(int members) {
  constexpr std::uint64_t kMostSpans = 400'000;
  return kMostSpans / static_cast<std::uint64_t>(std::max(members, 4));
}

}  // namespace paceline
