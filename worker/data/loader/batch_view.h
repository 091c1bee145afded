#pragma once

#include <cstdint>

namespace paceline {

// Samples in host memory.
struct BatchView {
  int count = 0;
  const std::uint8_t* images = nullptr;  // NHWC; RGB or grey
  const std::int32_t* labels = nullptr;
  const std::uint64_t* seeds = nullptr;  // one for each sample, for dropout
  const std::uint64_t* ids = nullptr;    // their numbers in the data set; null if it is synthetic
};

}  // namespace paceline
