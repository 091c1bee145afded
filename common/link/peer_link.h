#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/link/congestion_control.h"
#include "common/link/link_meter.h"
#include "common/link/message_growth.h"
#include "common/link/send_window.h"
#include "common/link/uplink.h"

namespace paceline {

// The sending side of a connection between a worker and a server: when it takes a message, how
// large a one, and what it has carried. For one thread.
class PeerLink {
 public:
  // `uplink` is the whole process's, and must outlive the link. `wakeup` is signalled when a
  // message has been written.
  PeerLink(Uplink& uplink, std::shared_ptr<Wakeup> wakeup)
      : uplink_(&uplink), window_(std::move(wakeup)) {}

  // For each new connection, whose `socket` may close at any time.
  void connected(int socket);

  bool open(Time now);
  // Whether `open` last found too much under way. The wait is counted until it finds room.
  bool is_full() const { return flow_.full; }

  // Acknowledgements wake nobody. How long the thread may sleep before it asks `open` again.
  Seconds next_check(Time now) const;

  // How much the next message should carry, if the process has `peers` in all.
  std::uint64_t message_elements(std::size_t peers) const;

  // Call just before the message is sent.
  void sending(std::vector<Payload>& payloads, Time now);

  // Adds what the link has carried since the last call.
  void add_to(wire::Account& account, int peer) { meter_.take(socket_, peer, account); }

 private:
  std::uint64_t count_unacknowledged() const;
  void judge_last_message();

  Uplink* uplink_;
  Uplink::Flow flow_;
  SendWindow window_;
  MessageGrowth growth_;
  LinkMeter meter_;
  int socket_ = -1;
  std::optional<CongestionControl> congestion_;  // if the connection leaves the host
  bool waited_ = false;  // the window has been found full since the last message
  std::uint64_t last_bytes_ = 0;
  Time last_sent_;
};

}  // namespace paceline
