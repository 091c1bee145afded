#pragma once

#include <algorithm>
#include <cstdint>

namespace paceline {

// How many damaged samples are skipped unless the user says: a hundred, or one in a thousand if
// that is more, but never over half.
constexpr std::uint64_t default_max_bad_samples(std::uint64_t samples) {
  return std::min(std::max<std::uint64_t>(100, samples / 1000), samples / 2);
}

}  // namespace paceline
