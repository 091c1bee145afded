#include "server/daemon/worker_links.h"

#include <algorithm>

namespace paceline {

const PeerId* WorkerLinks::peer_of(std::uint32_t rank) const {
  const auto found = links_.find(rank);
  return found == links_.end() ? nullptr : &found->second.peer();
}

void WorkerLinks::add(std::uint32_t rank, const PeerId& peer) {
  StripedLink& link = links_.try_emplace(rank, *context_, peer).first->second;
  for (int stripe = 0; stripe < context_->channel->stripes(peer); ++stripe) link.connected(stripe);
}

void WorkerLinks::connected(const PeerId& peer, int stripe) {
  for (auto& [rank, link] : links_) {
    if (link.peer() == peer) link.connected(stripe);
  }
}

// The answer to a broadcast's root may come up after its turn here. The wakeup for the bytes that
// were just sent to the others then brings the next turn.
void WorkerLinks::send_replies(ShardSet& shards) {
  for (auto& entry : links_) {
    entry.second.fill(links_.size(), [&](std::uint64_t words) {
      return shards.next_reply(static_cast<int>(entry.first), words);
    });
  }
  context_->channel->flush();
}

void WorkerLinks::add_to(wire::Account& account) {
  for (auto& [rank, link] : links_) link.add_to(account, static_cast<int>(rank));
}

Seconds WorkerLinks::next_check() const {
  const Time now = Clock::now();
  Seconds least = Seconds::max();
  for (const auto& [rank, link] : links_) least = std::min(least, link.next_check(now));
  return least;
}

}  // namespace paceline
