#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/link/core_delay.h"
#include "common/link/lanes.h"
#include "common/link/link_rate.h"
#include "common/link/peer_link.h"
#include "common/net/striped_channel.h"

namespace paceline {

// What the links of one process share. For one thread.
struct LinkContext {
  StripedChannel* channel = nullptr;
  std::shared_ptr<Wakeup> wakeup;  // is signalled when a link can take more
  Lanes lanes;
  Uplink uplink;
  CoreDelay delay;
};

// The sending side of all the connections to one peer, each a PeerLink. They take turns. A slow
// link uses only the first, since each one that is in use queues bytes ahead of an urgent chunk.
// For one thread.
class StripedLink {
 public:
  // `context` must outlive the link.
  StripedLink(LinkContext& context, PeerId peer);

  const PeerId& peer() const { return peer_; }

  // For each new connection of a stripe. Until then, only the first stripe takes messages.
  void connected(int stripe);

  // Queues packets on the channel while a connection takes one and `next` gives one. That is told
  // how many words the packet should carry. The process sends to `peers` in all.
  template <typename Next>
  void fill(std::size_t peers, Next next) {
    while (const std::optional<std::size_t> stripe = open_stripe()) {
      auto packet = next(message_elements(*stripe, peers));
      if (!packet) return end_waits();
      packet->header.set_link_rate(context_->uplink.link_rate());
      queue(*stripe, packet->header.SerializeAsString(), std::move(packet->payloads));
    }
  }

  // As in PeerLink.
  Seconds next_check(Time now) const;
  void add_to(wire::Account& account, int rank);

 private:
  std::size_t in_use() const;
  std::optional<std::size_t> open_stripe();
  void end_waits();
  std::uint64_t message_elements(std::size_t stripe, std::size_t peers) const;
  void queue(std::size_t stripe, std::string header, std::vector<Payload> payloads);

  LinkContext* context_;
  PeerId peer_;
  std::vector<PeerLink> flows_;  // by stripe
  std::size_t turn_ = 0;
  LinkRate rate_;
  double fastest_ = 0;  // bytes a second
};

}  // namespace paceline
