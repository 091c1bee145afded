#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "common/base/clock.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {

// How fast one connection has been taking bytes of late, and how much should queue for it. Large
// messages cost less work for each byte, but nothing urgent can overtake what is queued. The rate
// is by the clock and not by the time that writes take: buffers make any idle link look fast.
class LinkRate {
 public:
  static constexpr std::uint64_t kLargestMessageElements = 16 * kChunkElements;

  void add(std::uint64_t bytes, Time now) {
    rate_ = bytes_per_second(now) + static_cast<double>(bytes) / kMemory.count();
    updated_ = now;
  }

  double bytes_per_second(Time now) const { return rate_ * std::exp((updated_ - now) / kMemory); }

  // What the host's link carries in a millisecond, if `peers` share it equally.
  std::uint64_t message_elements(std::size_t peers, Time now) const {
    const Seconds time = std::min(kTimeOnLink * static_cast<double>(peers), kLongestTime);
    const auto bytes = static_cast<std::uint64_t>(bytes_per_second(now) * time.count());
    return std::clamp(bytes / sizeof(float), kMessageElements, kLargestMessageElements);
  }

  // A second message is needed only where the kernel could run dry while we make the next.
  int messages(Time now) const {
    return bytes_per_second(now) * kTimeToRefill.count() > kMessageElements * sizeof(float) ? 2 : 1;
  }

 private:
  static constexpr Seconds kMemory{0.05};
  static constexpr Seconds kTimeOnLink{0.001};
  static constexpr Seconds kLongestTime{0.004};
  static constexpr Seconds kTimeToRefill{0.002};

  double rate_ = 0;
  Time updated_;
};

}  // namespace paceline
