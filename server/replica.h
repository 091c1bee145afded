#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "server/shard.h"

namespace paceline {

// One copy of a shard, in the role that the map gives it. It takes only messages of its present
// epoch, which is what fences a primary that was given up: no backup answers it any more.
class Replica {
 public:
  // As for Shard. The welcome's rank is the shard's number.
  Replica(const wire::ToMember& welcome, std::uint64_t memory_limit, int threads)
      : number_(welcome.welcome().rank()), shard_(welcome, memory_limit, threads) {}

  // With each version of the map, one of these.
  void lead(const wire::ShardMap::Placement& placement);
  void follow(const wire::ShardMap::Backup& pairing);

  Shard& shard() { return shard_; }
  bool is_primary() const { return role_ != Role::kBackup; }
  // Whether it is a primary that has not stopped to hand over.
  bool serves() const { return role_ == Role::kServing || role_ == Role::kToStop; }
  wire::ShardStamp stamp() const { return stamp_of(epoch_); }

  // A worker's message, or the primary's.
  void receive(Packet<wire::ToServer> packet);
  bool work(std::uint64_t elements);

  // As a primary.
  std::optional<Packet<wire::ToServer>> next_records(std::uint32_t server,
                                                     std::uint64_t most_words);
  void on_applied(std::uint32_t server, const wire::ToWorker& answer);
  bool awaits(std::uint32_t server) {
    return backups_.contains(server) && shard_.log().awaits(server);
  }

  // As a backup: what to tell the primary, if more has been applied.
  std::optional<wire::ToWorker> next_answer();

  // For the scheduler: that it is filled, or has handed over.
  std::optional<wire::ToScheduler> next_news();

  // Sets how far the shard's counts have risen since the last call, and a primary's tables.
  void take_account(wire::ServerAccount& rise);

 private:
  enum class Role : std::uint8_t { kBackup, kServing, kToStop, kDraining, kHandedOver };

  wire::ShardStamp stamp_of(std::uint64_t epoch) const;
  void begin_epoch(std::uint64_t epoch, Role role);
  void receive_records(Packet<wire::ToServer> packet);

  std::uint32_t number_;
  Shard shard_;
  Role role_ = Role::kServing;
  std::uint64_t epoch_ = 0;
  std::map<std::uint32_t, std::uint64_t> backups_;  // the epoch of each, by server
  std::uint64_t answered_ = 0;                      // entries of the log
  bool filled_ = true;                              // as far as the scheduler has been told
  wire::ServerAccount accounted_;
};

}  // namespace paceline
