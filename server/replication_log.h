#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/priority_queue.h"
#include "server/log_entry.h"

namespace paceline {

// Everything that is about to happen to a shard, until all its backups have it. Changes of chunks
// wait by priority, and get their place in the order only when a link can take them. An entry is
// committed when every backup that needs it has applied it, so with no backups at once.
class ReplicationLog {
 public:
  // What a backup lacks that has nothing of the shard.
  struct Fill {
    std::vector<LogEntry> beginning;   // all but the chunks
    std::vector<std::uint32_t> slots;  // by key; later keys start empty everywhere
    // As of the entries that have been taken.
    std::function<LogEntry(ChunkId)> copy;
    bool lacks_rows = false;  // until `end_rows`
  };

  // Backups go by their server's rank. One without a `fill` has all that the shard has.
  void add_backup(std::uint32_t server, std::optional<Fill> fill);
  void remove_backup(std::uint32_t server);
  bool has_backups() const { return !backups_.empty(); }

  // A table's copy is made by its owner, at a moment when none of its changes is in the log. Only
  // later changes of tables wait behind it.
  bool lacks_rows(std::uint32_t server) const;
  bool has_room_for_rows(std::uint32_t server) const;
  void add_rows(std::uint32_t server, LogEntry copy);
  void end_rows(std::uint32_t server) { backups_.at(server).fill.value().lacks_rows = false; }

  void offer(int priority, LogEntry change);
  // Ahead of the changes that wait.
  void append(LogEntry entry);
  // Gives those their places too, and returns how many entries there have been in all.
  std::uint64_t seal();

  // At least one record, and then as many as fit `most_words`.
  std::optional<Packet<wire::LogRecords>> next_message(std::uint32_t server,
                                                       std::uint64_t most_words);
  // Throws Error if the backup was not sent so many more.
  void on_applied(std::uint32_t server, std::uint64_t records);
  bool awaits(std::uint32_t server) const;

  // The oldest entry if it is committed, and otherwise null.
  const LogEntry* next_committed();
  LogEntry take();
  std::uint64_t taken() const { return taken_; }
  bool empty() const { return ordered_.empty() && waiting_.empty(); }

  std::uint64_t bytes_sent() const { return bytes_sent_; }

 private:
  struct Slot {
    LogEntry entry;
    int awaited = 0;  // backups
  };
  struct Backup {
    std::deque<std::shared_ptr<Slot>> unsent;
    std::deque<std::shared_ptr<Slot>> unapplied;
    std::optional<Fill> fill;   // until its last record has its place
    std::deque<LogEntry> rows;  // copies that have no place yet
    ChunkId next_copy;
    std::uint64_t copies_out = 0;
    std::uint64_t row_words_out = 0;
    std::uint64_t messages = 0;

    bool has(ChunkId chunk) const;
    void enqueue(const std::shared_ptr<Slot>& slot);
    void enqueue_own(LogEntry entry);
    bool enqueue_next_rows();
  };

  bool order_next();
  bool continue_fill(Backup& backup);

  std::map<std::uint32_t, Backup> backups_;
  PriorityQueue<LogEntry> waiting_;
  std::deque<std::shared_ptr<Slot>> ordered_;
  std::uint64_t taken_ = 0;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace paceline
