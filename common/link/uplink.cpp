#include "common/link/uplink.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace paceline {
namespace {

// These go without a limit, to see what the link gives.
constexpr std::uint64_t kTrialBytes = std::uint64_t{16} << 20;
// Lets the rate grow on a path whose own delay is much longer than our queue.
constexpr double kRoundTrips = 1.25;
// An acknowledgement of a message's last segments may be delayed, so these must not count.
constexpr std::uint64_t kSmallestWindow = 20 << 10;
constexpr Seconds kSendersPeriod{0.03};
constexpr Seconds kDrainSample{0.05};

}  // namespace

void Uplink::add(Flow& flow, std::uint64_t bytes, Time now) {
  flow.unacknowledged += bytes;
  sent_ += bytes;
  rate_.add(bytes, now);
  capacity_ = std::max(capacity_, rate_.bytes_per_second(now));
  const auto period = static_cast<std::int64_t>(now.time_since_epoch() / kSendersPeriod);
  if (period != period_) {
    senders_before_ = period == period_ + 1 ? senders_ : 0;
    senders_ = 0;
    period_ = period;
  }
  if (std::exchange(flow.period, period) != period) ++senders_;
}

bool Uplink::admits(Flow& flow, std::uint64_t allowance, Time now,
                    const std::function<std::uint64_t()>& count) {
  const std::uint64_t limit = std::max(window(flow.round_trip), allowance);
  if (flow.unacknowledged > limit) {
    const std::uint64_t before = std::exchange(flow.unacknowledged, count());
    // A count can be too high by a message, which cancels out only if no look is left out.
    if (flow.full || now - flow.looked < kQueue) {
      note_drained(static_cast<double>(before) - static_cast<double>(flow.unacknowledged),
                   flow.looked, now);
    }
    flow.looked = now;
  }
  flow.full = flow.unacknowledged > limit;
  if (flow.full) {
    flow.room_from = now + Seconds(static_cast<double>(flow.unacknowledged - limit)) /
                               std::max<std::uint64_t>(link_rate(), 1);
  }
  return !flow.full;
}

// A worker and a server on one link each see a different part of it, which may be only half. The
// one with the smaller windows would fall behind in every step, and leave other links idle. So all
// go by the fastest, unless its link must be of another kind.
std::uint64_t Uplink::link_rate() const {
  const auto seen = static_cast<std::uint64_t>(capacity_);
  return std::clamp(heard_, seen, 2 * seen);
}

std::uint64_t Uplink::window(Seconds round_trip) const {
  if (sent_ < kTrialBytes) return std::numeric_limits<std::uint64_t>::max();
  const double all = static_cast<double>(link_rate()) * (kRoundTrips * round_trip + kQueue).count();
  const double share = all / std::max({senders_, senders_before_, 1});
  return std::max(kSmallestWindow, static_cast<std::uint64_t>(share));
}

// The rate by the clock misses how fast a link is whose bursts are short. This one leaves out the
// pauses between them.
void Uplink::note_drained(double bytes, Time since, Time now) {
  drained_ += bytes;
  draining_ += now - std::max(since, std::exchange(drained_until_, now));
  if (draining_ < kDrainSample) return;
  capacity_ = std::max(capacity_, std::exchange(drained_, 0) / draining_.count());
  draining_ = {};
}

}  // namespace paceline
