#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "common/base/error_types.h"

namespace paceline {

// The stored bytes of one sample are unusable, and would be on every try. Such a sample may be
// skipped. Other failures, such as a disk's, are plain Errors and stop the job.
class DamagedData : public Error {
 public:
  using Error::Error;
};

// What was left out, and why.
struct DamagedSample {
  std::string location;  // such as "record 7 of train.rec (at byte 81920)"
  std::string reason;
  std::uint64_t samples = 1;  // more, where a stretch of a file is lost

  bool operator==(const DamagedSample&) const = default;
};

// How many damaged samples are skipped unless the user says: a hundred, or one in a thousand if
// that is more, but never over half.
constexpr std::uint64_t default_max_bad_samples(std::uint64_t samples) {
  return std::min(std::max<std::uint64_t>(100, samples / 1000), samples / 2);
}

}  // namespace paceline
