#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "common/net/handshake.h"
#include "common/net/port_probe.h"
#include "common/net/routed_session.h"
#include "common/net/stray_log.h"

namespace paceline {

// The peers that dial a channel. One whose connection has closed is kept until it dials again, or
// its LivenessPort refuses. Times are an AwakeClock's.
class AcceptedPeers {
 public:
  // The first two must outlive this.
  AcceptedPeers(zmq::context_t& context, ChannelInbox& inbox, FileDescriptor listener,
                const Protection& protection, std::size_t expected_peers);

  void set_patience(Seconds patience) { patience_ = patience; }
  void hang_up(const PeerId& name);

  // Null for a peer that has gone.
  RoutedSession* session(const PeerId& name);
  int descriptor(const PeerId& name) const;

  // Reads one message, which may leave nothing in the inbox. Returns false if there was none.
  bool read();
  // The same for as many as are worth opening together.
  bool read_several(ThreadTeam& team);

  // Adds what to wait for, events first, and returns when to call `advance` at the latest.
  Seconds add_to(PollItems& items);
  void advance(Seconds now, bool has_events);
  // For each kSessionTick.
  void tick();

 private:
  struct Peer {
    PeerId name;
    RoutedSession session;
    int descriptor = -1;
    Endpoint liveness;  // with port zero if there is none
    // That port has been seen open. A firewall may refuse in the name of a peer that lives.
    bool liveness_shows = false;
  };

  // Of a peer that has no connection, or whose liveness port is on trial.
  struct Watch {
    Seconds since;
    std::optional<PortProbe> probe;
  };

  struct Connection {
    std::string address;
    std::uint64_t number = 0;  // in order of arrival
    Peer* peer = nullptr;      // until it greets
    bool cut_off = false;
  };

  // An encrypted connection that has its keys, and has yet to greet.
  struct Arrival {
    Framing framing;
    int descriptor = -1;
    std::uint64_t connection = 0;  // its number
  };

  void on_stranger(IncomingMessage& incoming);
  void on_offer(const IncomingMessage& incoming);
  void on_greeting(const Envelope& greeting, const IncomingMessage& incoming, Framing& framing);
  void refuse(int descriptor);
  void forget_closed_arrivals();
  void attach(Peer& peer, int descriptor, std::uint16_t liveness_port);
  void detach(Peer& peer);
  void watch(Peer& peer);
  bool seems_gone(Peer& peer, Watch& watch);
  void follow_watches();
  void end(PeerId name);
  void read_events();
  void catch_up_on(int descriptor);
  void cut_off(int descriptor);
  void cut_off_strangers();
  void cut_off_floods();

  ChannelInbox* inbox_;
  Protection protection_;
  std::optional<ZapHandler> zap_handler_;
  Router router_;
  std::uint16_t port_;
  std::size_t most_idle_;     // connections without a peer
  std::size_t most_awaited_;  // peers without a connection; each stripe counts as one
  Seconds patience_{1};
  Seconds now_{0};
  std::map<PeerId, Peer> peers_;
  std::map<SessionId, Peer*> sessions_;
  std::map<std::string, Peer*> routes_;
  std::map<std::string, Arrival> arrivals_;  // by route
  std::map<PeerId, Watch> watches_;
  std::map<int, Connection> connections_;  // that are open, by descriptor
  std::uint64_t connections_made_ = 0;
  std::uint64_t peers_made_ = 0;
  StrayLog damage_log_;
  bool refusing_ = false;  // the next connection to end has failed its handshake
};

}  // namespace paceline
