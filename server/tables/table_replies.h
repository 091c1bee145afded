#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "common/base/thread_team.h"
#include "proto/exchange.pb.h"
#include "server/rows/stored_table.h"

namespace paceline {

// What has passed between the workers and one shard of a table.
struct TableTraffic {
  std::uint64_t pushes = 0;
  std::uint64_t rows_pushed = 0;
  std::uint64_t rows_fetched = 0;    // that were sent
  std::uint64_t bytes_received = 0;  // of values
  std::uint64_t bytes_sent = 0;
};

using RowQuestion = std::variant<wire::RowFetch, wire::RowScan>;

// Rows that are fetched ahead are for a later step, so they take the link when nothing else does.
enum class RowsDue : std::uint8_t { kNow, kLater };

// What a shard owes one worker about tables. Rows are read only when a message is made, so a slow
// link costs no memory for them.
class TableReplies {
 public:
  // One that `waits` is for after the worker's change to that table which is under way.
  void ask(RowQuestion question, bool waits);
  void on_applied(std::uint32_t table, std::uint64_t number);

  // All changes that are done, and answers of that kind until they reach `words`.
  std::optional<Packet<wire::ToWorker>> next(RowsDue due, std::uint64_t words,
                                             std::map<std::uint32_t, StoredTable>& tables,
                                             std::map<std::uint32_t, TableTraffic>& traffic,
                                             ThreadTeam& team);

  std::size_t pending() const;

 private:
  void queue(RowQuestion question);

  wire::TableReplies done_;
  std::deque<RowQuestion> due_now_;
  std::deque<RowQuestion> due_later_;
  std::map<std::uint32_t, std::vector<RowQuestion>> waiting_;  // by table
};

}  // namespace paceline
