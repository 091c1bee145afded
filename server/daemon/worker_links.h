#pragma once

#include <cstdint>
#include <map>

#include "common/link/striped_link.h"
#include "server/shard_set.h"

namespace paceline {

// A server's connections to its workers, and the flow of replies over them. For one thread.
class WorkerLinks {
 public:
  // `context` must outlive the links.
  explicit WorkerLinks(LinkContext& context) : context_(&context) {}

  // Null until `add`, and again after `remove`.
  const PeerId* peer_of(std::uint32_t rank) const;

  void add(std::uint32_t rank, const PeerId& peer);
  void connected(const PeerId& peer, int stripe);
  void remove(std::uint32_t rank) { links_.erase(rank); }

  // Sends each worker as much as its link will take.
  void send_replies(ShardSet& shards);

  // How long the thread may sleep before a link can take more, if the wakeup stays silent.
  Seconds next_check() const;

  // Adds what each link has carried since the last call.
  void add_to(wire::Account& account);

 private:
  LinkContext* context_;
  std::map<std::uint32_t, StripedLink> links_;  // by rank
};

}  // namespace paceline
