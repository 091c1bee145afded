#include "common/link/peer_link.h"

#include <algorithm>
#include <limits>

#include "common/net/endpoint.h"
#include "common/net/tcp_state.h"

namespace paceline {

void PeerLink::connected(int socket) {
  socket_ = socket;
  meter_.restart();
  congestion_.reset();
  flow_.round_trip = read_tcp_state(socket).least_round_trip;
  // Where the kernel does not tell the path's delay, windows cannot be sized, and TCP is left
  // alone.
  if (flow_.round_trip > Seconds(0) && leaves_host(socket)) congestion_.emplace(socket);
}

bool PeerLink::open(Time now) {
  if (!window_.open()) return false;
  const bool was_full = flow_.full;
  // TCP needs data behind a lost packet to notice the loss, and must go on while it repeats that.
  const std::uint64_t allowance = congestion_ && congestion_->lossy()
                                      ? std::numeric_limits<std::uint64_t>::max()
                                      : (window_.messages() - 1) * last_bytes_;
  const bool admitted =
      uplink_->admits(flow_, allowance, now, [this] { return count_unacknowledged(); });
  if (flow_.full != was_full) meter_.hold(flow_.full);
  waited_ |= flow_.full;
  return admitted;
}

std::uint64_t PeerLink::message_elements(std::size_t peers) const {
  return std::max(window_.message_elements(peers), growth_.elements());
}

std::uint64_t PeerLink::count_unacknowledged() const {
  // In this order, a message that is being written counts twice rather than not at all.
  const std::uint64_t unwritten = window_.unwritten();
  return unwritten + count_unacknowledged_bytes(socket_).value_or(0);
}

Seconds PeerLink::next_check(Time now) const {
  // A slow or frozen peer is asked after less often.
  constexpr Seconds kShortestSleep{0.001};
  constexpr int kLooksInAWait = 32;
  if (!flow_.full) return Seconds::max();
  return std::max({kShortestSleep, flow_.room_from - now, (now - last_sent_) / kLooksInAWait});
}

void PeerLink::judge_last_message() {
  const bool written = window_.unwritten() == 0;
  const bool kept_up = !std::exchange(waited_, false) && count_unacknowledged_bytes(socket_) == 0U;
  // An empty kernel says nothing of a message that ZeroMQ has yet to write.
  if (written || !kept_up) growth_.note(last_bytes_, kept_up);
}

void PeerLink::sending(std::vector<Payload>& payloads, Time now) {
  if (payloads.empty()) return;
  if (congestion_) {
    judge_last_message();
    last_bytes_ = size_in_bytes(payloads);
    last_sent_ = now;
    uplink_->add(flow_, last_bytes_, now);
    congestion_->sending(last_bytes_);
  }
  window_.charge(payloads);
  meter_.sending(payloads);
}

}  // namespace paceline
