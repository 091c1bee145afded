#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "common/net/channel.h"
#include "common/net/router.h"
#include "common/net/session.h"

namespace paceline {

// How often a channel looks after its sessions.
inline constexpr Seconds kSessionTick{0.2};

// What a channel has yet to hand to its user.
struct ChannelInbox {
  std::deque<Delivery> deliveries;
  std::vector<LinkEvent> events;
};

// A Session on its present route, with that connection's framing. It writes whatever is due at
// once, and chooses when an acknowledgement is worth a message of its own.
class RoutedSession {
 public:
  // `router` must outlive the session.
  RoutedSession(Router& router, const SessionId& id) : router_(&router), id_(id) {}

  const SessionId& id() const { return id_; }
  const std::string& route() const { return route_; }
  bool established() const { return session_.established(); }
  bool awaits_acknowledgement() const { return session_.awaits_acknowledgement(); }

  void dial(std::string route, Framing framing, std::uint16_t liveness_port);
  void disconnect() { session_.disconnect(); }

  void queue(const std::string& header, std::vector<Payload> payloads);
  void flush();
  // The steps of `flush`, for a caller that seals in between. It writes in the same order.
  std::optional<OutgoingMessage> pack_next();
  void write(OutgoingMessage message);

  void acknowledge();

  // The listener's answer to a greeting on a new route. Returns false if it is out of date, and
  // otherwise takes `framing`.
  bool accept(const Envelope& greeting, const std::string& route, Framing& framing);

  // For a caller that opens several messages from the present route before it passes them on.
  void number(IncomingMessage& incoming) { framing_.number(incoming); }

  // For what comes on the present route. Moves a message to `inbox`. kDamaged comes once.
  Receipt receive(IncomingMessage& incoming, const PeerId& peer, ChannelInbox& inbox);

  // For each kSessionTick. `descriptor` is the connection's socket, or negative.
  void tick(int descriptor);

 private:
  OutgoingMessage pack(const Envelope& envelope, std::string_view header,
                       std::span<Payload> payloads);
  void flush_out_stall(int descriptor);

  Router* router_;
  SessionId id_;
  std::string route_;
  Framing framing_;
  std::uint16_t liveness_port_ = 0;
  Session<Packet<std::string>> session_;
  // Since we last wrote.
  std::size_t bytes_received_ = 0;
  int idle_ticks_ = 0;
  // For which the other host has had all that we wrote, and the peer has acknowledged no more.
  std::uint64_t stalled_ticks_ = 0;
  std::uint64_t stalled_at_ = 0;
};

}  // namespace paceline
