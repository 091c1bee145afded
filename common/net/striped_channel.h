#pragma once

#include <deque>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/net/channel.h"
#include "common/net/message_order.h"

namespace paceline {

inline constexpr int kMostStripes = 16;

// The lanes that the connections to one peer take, one each. They count round a channel's lanes.
struct LaneRange {
  int first = 0;
  int count = 1;
};

struct StripeEvent : LinkEvent {
  int stripe = 0;  // of kUp
};

// A Channel whose peers may have several connections, their stripes, all to one port. Each stripe
// is a session of its own. The sender picks one for each message, and the messages of a peer still
// arrive once and in order. The end of any stripe is the end of its peer.
//
// A peer with one stripe gets the very messages that a Channel would send, so either end may be a
// plain Channel. Calls that Channel has too are as there.
class StripedChannel {
 public:
  // `channel` must outlive this, and is not used beside it.
  explicit StripedChannel(Channel& channel) : channel_(&channel) {}

  // `peer` has no '/'.
  void dial(const Endpoint& endpoint, const PeerId& peer, const Protection& protection,
            LaneRange lanes);
  void hang_up(const PeerId& peer);

  // How many stripes the peer has by now. Each end counts them from 0, and a kUp tells of each
  // after the first.
  int stripes(const PeerId& peer) const;
  int descriptor(const PeerId& peer, int stripe) const;

  void queue(const PeerId& peer, int stripe, std::string header, std::vector<Payload> payloads);
  void flush() { channel_->flush(); }
  // On the first stripe, and at once.
  void send(const PeerId& peer, std::string header);

  std::optional<Delivery> receive();
  std::vector<StripeEvent> take_events();
  void wait(Seconds timeout, std::initializer_list<int> descriptors);

 private:
  // Where a dialled peer's further stripes go.
  struct Destination {
    Endpoint endpoint;
    Protection protection;
    LaneRange lanes;
  };
  struct Bundle {
    PeerId name;
    std::string greeting;  // the first message of each stripe
    std::vector<PeerId> stripes;
    std::optional<Destination> destination;
    MessageOrder order;
  };

  const PeerId& stripe_of(const PeerId& peer, int stripe) const;
  void dial_stripe(Bundle& bundle);
  void accept_stripe(const Delivery& greeting);
  bool read();
  void on_event(const LinkEvent& event);
  void close(const PeerId& peer);
  void end(PeerId peer, LinkEvent::Kind kind);

  Channel* channel_;
  std::map<PeerId, Bundle> bundles_;     // of the peers that have several stripes, or will
  std::map<PeerId, Bundle*> by_stripe_;  // the same, by the channel's names
  std::deque<Delivery> deliveries_;
  std::vector<StripeEvent> events_;
};

}  // namespace paceline
