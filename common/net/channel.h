#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "common/net/endpoint.h"
#include "common/net/protection.h"
#include "common/protocol/packet.h"

namespace paceline {

class ThreadTeam;

// A larger frame closes its connection. ZeroMQ sets this much aside even for a stranger in the
// handshake, so it has room for eight chunks and little more; long headers travel in pieces.
inline constexpr std::size_t kMaxFrameBytes = std::size_t{513} << 10;
// A larger header arrives as one that cannot be parsed.
inline constexpr std::size_t kMaxHeaderBytes = std::size_t{64} << 20;
// Connections that have sent no message, beyond those of the peers expected.
inline constexpr std::size_t kMostStrangers = 128;

// Names a peer within its channel, over all of its connections.
using PeerId = std::string;

struct Delivery {
  PeerId peer;
  std::string header;
  std::vector<Payload> payloads;
};

struct LinkEvent {
  enum class Kind : std::uint8_t {
    kUp,       // there is a new `descriptor`; an accepted peer's first goes without saying
    kDown,     // the peer's process or channel has ended, or a listener has hung up
    kRefused,  // a handshake failed for good; for a listener, `peer` is the stranger's address
  };
  Kind kind = Kind::kUp;
  PeerId peer;
  bool resumed = false;  // kUp: an earlier connection broke, and nothing was lost
};

// Messages to and from many peers, which arrive once and in order. A connection that closes or
// sticks is made again, and so is an encrypted one on which anything was changed. A peer that is
// frozen or cut off causes no event, so the caller must judge silence, and hang up on those that it
// gives up.
//
// Each of its lanes is one of ZeroMQ's I/O threads, which it has to itself, so that one channel's
// traffic never delays another's, and a thread that seals and opens. For one thread at a time,
// which must keep calling `wait` and `receive`. Nothing blocks but `wait`.
class Channel {
 public:
  // Only dials.
  Channel() : Channel(1) {}
  explicit Channel(int lanes);
  // Also accepts peers. They should speak at once: when too many have not, the oldest are cut off.
  explicit Channel(FileDescriptor listener, const Protection& protection = {},
                   std::size_t expected_peers = 0, int lanes = 1);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  // Drops whatever is unsent.
  ~Channel();

  // Keeps trying until `endpoint` answers. Messages sent meanwhile wait. Names that begin with '#'
  // are those of accepted peers, which take the lane that has the fewest. Lanes count round.
  void dial(const Endpoint& endpoint, const PeerId& peer, const Protection& protection = {},
            int lane = 0);

  // Forgets a peer and what was kept for it. Nothing more is heard of it, and a dialled peer's name
  // may be used again.
  void hang_up(const PeerId& peer);

  // Where a firewall hides whether an accepted peer lives, it counts as down once it has been
  // without a connection for this long. The default is a second.
  void set_patience(Seconds patience);

  // Payloads, of at most a chunk each, are borrowed. They are never read
  // again once the peer has received them. Returns false if the peer has gone.
  bool send(const PeerId& peer, const std::string& header, std::vector<Payload> payloads = {});

  // Like `send`, but with several lanes the payloads are read only by `flush`, which seals all that
  // is queued at once. That must come before any other call that sends, receives or waits.
  void queue(const PeerId& peer, const std::string& header, std::vector<Payload> payloads);
  void flush();

  // A thread for each lane, the caller's included. The caller may give it other work too.
  ThreadTeam& team();

  std::optional<Delivery> receive();

  // Tells the peer now what has been received, which is otherwise done within a second or so.
  void acknowledge(const PeerId& peer);

  // Whether the peer has yet to acknowledge something, and has not gone.
  bool awaits_acknowledgement(const PeerId& peer) const;

  // The connection's socket, or -1. Only for reading its statistics: it may just have closed.
  int descriptor(const PeerId& peer) const;

  // kDown and kRefused are final, and are reported after all of that peer's messages.
  std::vector<LinkEvent> take_events();

  // Returns when there may be a message or an event, when one of `descriptors` is readable, or
  // at the latest after `timeout`. Negative descriptors are passed over.
  void wait(Seconds timeout, std::initializer_list<int> descriptors);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
