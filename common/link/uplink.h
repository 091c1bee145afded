#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "common/base/clock.h"
#include "common/link/link_rate.h"

namespace paceline {

// Limits what one process has under way to other hosts. TCP alone fills the buffers of the card and
// the switch, where nothing urgent can overtake, and shares them unevenly. Equal windows, which add
// up to little more than the path holds, keep those buffers nearly empty and the connections in
// step. Touches no socket and no clock.
class Uplink {
 public:
  // Beyond the path's own delay, the windows hold this much at the fastest rate seen.
  static constexpr Seconds kQueue{0.003};

  // One connection.
  struct Flow {
    Seconds round_trip{};              // with empty queues
    std::uint64_t unacknowledged = 0;  // at most
    bool full = false;
    Time looked;
    Time room_from;            // if full: it cannot drain sooner at the fastest rate seen
    std::int64_t period = -1;  // in which it last sent
  };

  void add(Flow& flow, std::uint64_t bytes, Time now);

  // Whether `flow` may send a message. It always may with no more than `allowance` bytes under way.
  // `count` gives its unacknowledged bytes, and is called only when they could be too many.
  bool admits(Flow& flow, std::uint64_t allowance, Time now,
              const std::function<std::uint64_t()>& count);

  // Bytes a second, which the windows are sized for. Peers tell each other.
  std::uint64_t link_rate() const;
  void hear_of(std::uint64_t link_rate) { heard_ = std::max(heard_, link_rate); }

 private:
  std::uint64_t window(Seconds round_trip) const;
  void note_drained(double bytes, Time since, Time now);

  // Bytes a second. It never falls, so that another program's queue cannot talk us down.
  double capacity_ = 0;
  std::uint64_t heard_ = 0;  // the most that any peer has told
  LinkRate rate_;
  std::uint64_t sent_ = 0;

  // While some window was full, since the last sample.
  double drained_ = 0;
  Seconds draining_{};
  Time drained_until_;

  std::int64_t period_ = 0;
  int senders_ = 0;  // in this period
  int senders_before_ = 0;
};

}  // namespace paceline
