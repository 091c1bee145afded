#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/net/liveness_port.h"
#include "common/net/port_probe.h"
#include "common/net/routed_session.h"
#include "common/net/stray_log.h"

namespace paceline {

// The peers that a channel dials. It makes their connections again when those close or stick, and
// takes a peer for gone when its port refuses or does not know the session. Times are an
// AwakeClock's.
class DialledPeers {
 public:
  // Both must outlive this.
  DialledPeers(zmq::context_t& context, ChannelInbox& inbox);

  void dial(const Endpoint& endpoint, const PeerId& name, const Protection& protection, int lane,
            Seconds now);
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
  void tick(Seconds now);

 private:
  struct Peer {
    PeerId name;
    Endpoint endpoint;
    Protection protection;
    RoutedSession session;
    int lane = 0;

    // Of the present attempt to connect.
    std::string address;  // "" if there is none
    std::string route;
    int descriptor = -1;
    Seconds began{0};
    std::optional<KeyOffer> offer;  // until it is answered
    bool greeted = false;           // the session has this connection
    bool accepted = false;          // and the listener has said so

    std::optional<PortProbe> probe;  // while there is no attempt, or it is in doubt
    int setbacks = 0;                // since a connection last held, or brought a message
    // Both since a connection was last accepted.
    int failed_handshakes = 0;
    int stalled_handshakes = 0;
    bool met = false;  // ZeroMQ's handshake has succeeded
  };

  // An attempt that ZeroMQ still has.
  struct Abandoned {
    int descriptor = -1;  // while its connection is open
    bool cut_off = false;
  };

  // Gives up the present attempt, and makes the next one due.
  void connect(Peer& peer, Seconds now);
  void begin_attempts();
  void begin_attempt(Peer& peer);
  std::string unused_address(const Endpoint& endpoint);
  std::uint16_t liveness_port_towards(const Endpoint& endpoint);
  bool read_events();
  void on_event(const Router::Event& event, Seconds now);
  void greet(Peer& peer, Framing framing);
  void on_answer(Peer& peer, const IncomingMessage& answer);
  void on_failed_handshake(Peer& peer, int kind);
  void on_refusal(Peer& peer);
  bool handshake_has_stalled(const Peer& peer, Seconds now) const;
  void try_again(Peer& peer, Seconds now);
  void follow_probes(Seconds now);
  void abandon_attempt(Peer& peer);
  void end(Peer& peer, LinkEvent::Kind kind);
  void close_abandoned();

  ChannelInbox* inbox_;
  Router router_;
  std::map<PeerId, Peer> peers_;
  std::map<std::string, Peer*> attempts_;         // by address
  std::map<std::string, Peer*> routes_;           // the same, by route
  std::map<std::string, std::size_t> spellings_;  // how many each endpoint has had
  std::map<std::string, Abandoned> abandoned_;    // by address
  std::set<PeerId> due_;
  StrayLog damage_log_;
  Seconds now_{0};
  std::uint64_t attempts_made_ = 0;
  // By local address. They close before the connections, which is when listeners ask.
  std::map<std::string, LivenessPort> liveness_ports_;
};

}  // namespace paceline
