#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/link/striped_link.h"
#include "common/net/stray_log.h"
#include "server/shard_set.h"

namespace paceline {

// A server's connections to other servers: those that it dials, to send its shards' logs to their
// backups, and those over which it gets the logs of others. For one thread.
class BackupLinks {
 public:
  // The references must outlive the links.
  BackupLinks(const wire::ToMember& welcome, std::string secret, ShardSet& shards,
              LinkContext& context);

  // After each new map.
  void follow_map();

  // These two return whether it was about a peer that was dialled here.
  bool receive(const Delivery& delivery);
  bool on_event(const StripeEvent& event);
  // A primary's message has come from `peer`.
  void note_primary(const wire::ShardStamp& pairing, const PeerId& peer);

  // Answers the primaries, and sends each backup as much as its link will take.
  void send();

  // For the scheduler: the backups that have been found closed or silent since the last call.
  std::vector<wire::Unreachable> take_broken();

  // As in WorkerLinks.
  Seconds next_check() const;
  void add_to(wire::Account& account);

 private:
  struct Link {
    wire::ShardMap::Server server;
    StripedLink flow;
    Seconds last_answer{0};  // or when we began to wait
    bool broken = false;
  };
  struct Primary {
    std::uint64_t epoch = 0;
    PeerId peer;
  };

  void report(Link& link, const char* what, bool silent);

  std::uint64_t job_;
  std::string secret_;
  bool encrypted_;
  Seconds timeout_;
  std::size_t peers_;  // that the server sends to
  ShardSet* shards_;
  LinkContext* context_;
  StrayLog reconnections_;
  AwakeClock clock_;
  Seconds awake_{0};
  std::map<PeerId, Link> links_;
  std::map<std::uint32_t, Primary> primaries_;  // by shard
  std::vector<wire::Unreachable> broken_;
};

}  // namespace paceline
