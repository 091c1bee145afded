#pragma once

#include <bit>
#include <cstdint>

namespace paceline {

// Tells a path that keeps losing packets from one whose queue has overflowed once or twice. Our
// windows keep queues short, so the former's losses do not come from sending too fast.
class LossHistory {
 public:
  static constexpr std::uint64_t kSampleBytes = std::uint64_t{512} << 10;

  // For each kSampleBytes sent, with all the packets that the connection has lost so far.
  void note(std::uint32_t lost) {
    // The count falls when a packet proves to have arrived after all, and may wrap.
    const bool grew = static_cast<std::int32_t>(lost - lost_) > 0;
    if (grew) lost_ = lost;
    samples_ = samples_ << 1 | (grew ? 1 : 0);
    lossy_ = std::popcount(samples_) >= (lossy_ ? 1 : kLossySamples);
  }

  bool lossy() const { return lossy_; }

 private:
  static constexpr int kLossySamples = 4;

  std::uint64_t samples_ = 0;  // a bit for each of the latest, set if it lost any
  std::uint32_t lost_ = 0;
  bool lossy_ = false;
};

}  // namespace paceline
