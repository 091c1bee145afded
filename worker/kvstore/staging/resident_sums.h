#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "common/base/mapping.h"
#include "worker/kvstore/staging/resident_run.h"

namespace paceline {

// The first round of a whole step, for keys that live on a device: holds each gradient there, and
// finds the squares that a server would. For one thread.
class ResidentSums {
 public:
  explicit ResidentSums(DeviceLanes& lanes) : lanes_(&lanes) {}

  // Queues that work. Each push is left with one value, which its home can read.
  BusyStreams begin(std::span<KeyCall> calls);

  // Once those streams have caught up: fills in the calls' squares. Throws Error for a gradient
  // that is not finite, unless its optimizer skips overflow.
  void end(std::span<const KeyCall> calls);

 private:
  struct Room {
    std::size_t bytes = 0;
    Memory on_device;
    Mapping on_host;
    Memory pin;
  };

  void hold_sum(const ResidentRun<KeyCall>& run, BusyStreams& busy);
  void measure(Lane& lane, std::span<const KeyCall* const> calls);

  DeviceLanes* lanes_;
  // Keys that come together share their room, which is filed under the first one's number. That
  // key has no other call until they are all done.
  std::map<std::uint32_t, Room> sums_;
  std::map<std::uint32_t, Room> partials_;
  std::map<std::uint32_t, const double*> partials_on_host_;  // of every key
};

}  // namespace paceline
