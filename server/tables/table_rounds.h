#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>

#include "server/replication_log.h"
#include "server/rows/stored_table.h"
#include "server/tables/table_replies.h"
#include "server/tables/table_turns.h"
#include "server/worker_table.h"

namespace paceline {

// A shard's tables, and the requests for them. In sync mode a table is updated once every worker
// has pushed to it. With backups, the summed rows pass through the log first.
class TableRounds {
 public:
  // The shard's parts, which outlive this.
  struct Parts {
    const wire::Stamp* stamp = nullptr;
    WorkerTable* workers = nullptr;
    ReplicationLog* log = nullptr;
    ThreadTeam* team = nullptr;
    std::function<void(std::uint32_t key)> before_change;
  };

  TableRounds(Parts parts, PartitionRange partitions, bool sync);

  void declare(std::uint32_t key, const wire::Key& declared);

  // These two are by key.
  std::map<std::uint32_t, StoredTable>& stored() { return stored_; }
  const std::map<std::uint32_t, StoredTable>& stored() const { return stored_; }
  const TableTraffic& traffic(std::uint32_t key) const { return traffic_.at(key); }

  // Throws Error for requests that make no sense.
  void receive(Packet<wire::ToServer>& packet);

  // Serving a turn, or applying a record of the log, returns about how many elements it took.
  bool has_turn();
  std::uint64_t take_turn();
  std::uint64_t apply(const LogEntry& entry);

  std::optional<Packet<wire::ToWorker>> next_reply(int rank, RowsDue due, std::uint64_t words);

  // The log has a new backup that needs all tables. They go as `continue_fills` finds room.
  void begin_fill(std::uint32_t server);
  void continue_fills();

  // After a change of membership.
  void drop(std::uint32_t rank);
  void close_complete();

  void forget_requests();
  // No more pieces come of a record that has not ended.
  void begin_epoch() { from_log_ = {}; }

  // A round that cannot end once a worker has left.
  std::optional<Rounds::Open> find_open() const;
  std::size_t pending() const;

 private:
  struct Progress {
    TableTurns turns;
    int logged = 0;  // of this primary's changes, those that have not come out of the log
    bool is_candidate = false;
  };
  // The next partition that a backup gets. Tables from `end` on begin empty everywhere.
  struct Fill {
    std::uint32_t key = 0;
    std::uint32_t partition = 0;
    std::uint32_t end = 0;
  };

  StoredTable& find(std::uint32_t key);
  void record(std::uint32_t rank, WholeChange change);
  template <typename Question>
  void ask(std::uint32_t rank, Question& question);
  int members() const { return sync_ ? parts_.workers->members() : 0; }
  void add_candidate(std::uint32_t key);
  bool holds_up_fill(std::uint32_t key) const;
  void log(WholeChange change, wire::PushCounts counts);
  void apply(const WholeChange& change, const wire::PushCounts& counts, std::uint64_t generation);
  // Returns whether that backup has all.
  bool continue_fill(std::uint32_t server, Fill& fill);

  Parts parts_;
  PartitionRange partitions_;
  bool sync_;
  std::map<std::uint32_t, StoredTable> stored_;  // these three by key
  std::map<std::uint32_t, Progress> progress_;
  std::map<std::uint32_t, TableTraffic> traffic_;
  std::deque<std::uint32_t> candidates_;           // keys that may have a turn, each once
  std::map<std::uint32_t, TableReplies> replies_;  // by rank
  std::map<std::uint32_t, Fill> fills_;            // by server
  ChangeAssembly from_log_;
};

}  // namespace paceline
