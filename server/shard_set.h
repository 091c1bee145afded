#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/replica.h"

namespace paceline {

// The core of a server: the shards that it holds, as a primary or a backup, and which of them each
// message is for. In a job without backups that is one shard, for good. It touches no socket or
// clock, and is for one thread at a time. Calls that Shard has too are as there.
class ShardSet {
 public:
  explicit ShardSet(const wire::ToMember& welcome,
                    std::uint64_t memory_limit = std::numeric_limits<std::uint64_t>::max(),
                    int threads = 1);

  // Empty in a job without backups.
  const wire::ShardMap& map() const { return map_; }
  // The servers that have backups of this one's shards, in order of rank.
  std::vector<std::uint32_t> backup_servers() const;

  void attach(const wire::Attachment& attachment, std::span<std::byte> memory,
              const std::shared_ptr<const void>& owner = nullptr);

  // From a worker or a primary. One of an epoch that is over is dropped, and one of an epoch that
  // this server has yet to hear of waits for that map.
  void receive(Packet<wire::ToServer> packet);
  // From a backup.
  void receive(std::uint32_t server, const wire::ToWorker& answer);
  // Also takes maps.
  void on_order(const wire::ToMember& order, std::span<const Payload> frames = {});

  bool work(std::uint64_t elements);

  // After `work`, send all of these that the links take.
  std::optional<Packet<wire::ToServer>> next_records(std::uint32_t server,
                                                     std::uint64_t most_words = kMessageElements);
  std::vector<wire::ToWorker> take_answers();  // each for the primary of the shard that it names
  std::optional<Packet<wire::ToWorker>> next_reply(int rank,
                                                   std::uint64_t most_words = kMessageElements);
  std::vector<Packet<wire::ToScheduler>> take_reports();
  std::optional<Packet<wire::ToScheduler>> next_checkpoint_part();

  // Whether that server has been sent records which it has not answered.
  bool awaits(std::uint32_t server);
  bool has_received_from(int rank);
  // For all its shards together.
  void limit_snapshot(std::uint64_t bytes);
  bool waits_for_snapshot();
  void account(wire::ServerAccount& account);
  std::vector<TableSize> table_sizes();
  std::size_t pending();

 private:
  struct Held {
    std::unique_ptr<Replica> replica;
    std::uint64_t settled_at = 0;  // the place in its log of the last change of membership
  };

  Replica& add(std::uint32_t number);
  Replica* find(const wire::ShardStamp& stamp, bool has_stamp);
  void adopt(const wire::ShardMap& map);
  void place(std::uint32_t number, const wire::ShardMap::Placement& placement);
  void set_membership(const wire::ToMember& order);
  void pass_order(Replica& replica, const wire::ToMember& order, std::span<const Payload> frames);
  void report(const Replica& replica, Packet<wire::ToScheduler> packet);
  // Asks each shard in turn, starting after the one that gave the last.
  template <typename Ask>
  auto next_of_any(std::uint32_t& last, Ask ask);

  wire::ToMember welcome_;
  std::uint32_t rank_;
  std::uint64_t since_ = 0;  // the version of the map with which this server came
  bool has_backups_;
  std::uint64_t memory_limit_;  // of one shard
  int threads_;
  wire::ShardMap map_;
  std::map<std::uint32_t, Held> held_;  // by number
  std::vector<Packet<wire::ToServer>> early_;

  // What a shard that comes later must be told.
  WorkerTable workers_;
  std::uint64_t generation_;
  std::uint64_t snapshot_limit_ = std::numeric_limits<std::uint64_t>::max();

  std::uint64_t acknowledged_;  // a generation
  std::vector<Packet<wire::ToScheduler>> reports_;
  wire::ServerAccount account_;
  std::map<int, std::uint32_t> last_replied_;           // a shard, by worker
  std::map<std::uint32_t, std::uint32_t> last_logged_;  // by server
  std::uint32_t last_saved_ = 0;
};

}  // namespace paceline
