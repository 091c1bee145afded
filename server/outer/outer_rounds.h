#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "server/outer/outer_replies.h"
#include "server/replication_log.h"
#include "server/shard_totals.h"
#include "server/worker_table.h"

namespace paceline {

// A shard's rounds of local steps. Each chunk has one open round, which every push joins, however
// late. It ends when all workers have pushed. Under a quorum it also ends when most of them have
// said that its grace is over, or one insists. It then passes through the log, even with no
// backups, and is answered once that has been applied.
class OuterRounds {
 public:
  // The shard's parts, which outlive this.
  struct Parts {
    const std::vector<ShardKey>* keys = nullptr;
    const wire::Stamp* stamp = nullptr;
    WorkerTable* workers = nullptr;
    Rounds* rounds = nullptr;  // only for its counts of pushes
    ReplicationLog* log = nullptr;
    ShardTotals* totals = nullptr;
  };

  OuterRounds(const Parts& parts, bool has_quorum);

  // Throws Error for requests that make no sense.
  void receive(Packet<wire::ToServer>& packet);

  // A record of the log has been applied, with `change` as apply_outer_change returned it.
  void on_applied(const LogEntry& entry, Payload change);

  std::optional<Packet<wire::ToWorker>> next_reply(int rank, std::uint64_t most_words) {
    return replies_.next(rank, *parts_.keys, most_words);
  }

  // After a change of membership.
  void drop(std::uint32_t rank);
  void close_complete();

  void forget_requests();

  // One that cannot end once a worker has left. Under a quorum there is none.
  std::optional<Rounds::Open> find_open() const;
  std::size_t pending() const;

 private:
  struct Push {
    std::uint64_t number = 0;  // among the worker's to the chunk, from 1
    std::optional<std::uint64_t> version;
    double weight = 0;
    float fraction = 0;
    Payload frame;
    bool due = false;
  };
  struct Round {
    wire::OuterRule rule;
    std::map<std::uint32_t, Push> open;  // by rank
    std::map<std::uint32_t, Push> logged;
  };

  void record(std::uint32_t rank, const wire::OuterRequest& request,
              const wire::OuterRequest::Chunk& named, std::span<Payload>& frames);
  void join(std::uint32_t rank, ChunkId chunk, const wire::OuterRule& rule, Push push);
  bool is_complete(const Round& round) const;
  void close(ChunkId chunk, Round& round);

  Parts parts_;
  bool has_quorum_;
  std::map<std::pair<std::uint32_t, std::uint32_t>, Round> rounds_;  // by key and slot
  OuterReplies replies_;
};

}  // namespace paceline
