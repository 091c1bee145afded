#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"
#include "server/collectives/logged_collectives.h"
#include "server/outer/outer_rounds.h"
#include "server/shard_totals.h"
#include "server/tables/table_reports.h"
#include "server/tables/table_rounds.h"
#include "server/task_batch.h"
#include "server/worker_table.h"

namespace paceline {

// One thread's work between a server's looks at its sockets: about a third of a millisecond.
inline constexpr std::uint64_t kServerSliceElements = std::uint64_t{1} << 20;

// Some chunks of every key: messages go in, messages come out, and it touches no socket or clock.
// With backups, whatever changes it passes through its log first, so no worker sees an effect that
// they lack. For one thread at a time. An Error from any call ends the job; the weights are then
// still finite.
class Shard {
 public:
  // `welcome` is the scheduler's message to this server. Keys whose weights alone would take more
  // than `memory_limit` bytes are refused. `work` uses up to `threads`, the caller's included;
  // their number never changes a result.
  explicit Shard(const wire::ToMember& welcome,
                 std::uint64_t memory_limit = std::numeric_limits<std::uint64_t>::max(),
                 int threads = 1);
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;

  // Lets a worker's requests name `memory`. Segments come in order. The shard uses the memory, and
  // keeps `owner`, until it ends or drops that worker.
  void attach(const wire::Attachment& attachment, std::span<std::byte> memory,
              std::shared_ptr<const void> owner = nullptr);

  // Records the requests; `work` does the arithmetic. Throws StrayMessage for another job's, and
  // for those of a worker that was dropped.
  void receive(Packet<wire::ToServer> packet);

  // Updates and answers chunks that have all their pushes, the most urgent first, until
  // about `elements` are done. Returns whether it could do more at once.
  bool work(std::uint64_t elements);

  // The most urgent answers for that worker, as one message: at least one, and then as many as fit
  // `most_words` 4-byte words, or the layout's `bulk` if that is more. Those of all-reduces and
  // broadcasts come first, one in a message. Taking one may leave an answer for another worker.
  std::optional<Packet<wire::ToWorker>> next_reply(int rank,
                                                   std::uint64_t most_words = kMessageElements);

  // The next part of the checkpoint that workers last marked, while the scheduler has room for it.
  // Training goes on meanwhile. A later marker abandons what is left.
  std::optional<Packet<wire::ToScheduler>> next_checkpoint_part() {
    return snapshots_.next_part(keys_);
  }

  // While a checkpoint's copies of chunks take more than `bytes`, `work` does nothing, and only
  // taking parts lets it go on. At first there is no limit.
  void limit_snapshot(std::uint64_t bytes) { snapshots_.limit(bytes); }
  bool waits_for_snapshot() const { return snapshots_.out_of_room(); }

  bool sends_snapshot() const { return snapshots_.sending(); }

  // Handles WorkerLeft, Finish, checkpoints and reads of rows, and returns what to send to the
  // scheduler.
  std::vector<Packet<wire::ToScheduler>> on_order(const wire::ToMember& order,
                                                  std::span<const Payload> frames = {});
  // The answers that had to wait for the backups.
  std::vector<Packet<wire::ToScheduler>> take_reports() { return std::exchange(reports_, {}); }

  // Call `work` after it: rounds may have become complete.
  void set_membership(const wire::Membership& membership, std::uint64_t generation);
  // For a backup that has become the primary, and has its own backups.
  void close_complete_rounds();
  // For a new shard on a server that has been in the job for a while.
  void adopt_workers(const WorkerTable& workers, std::uint64_t generation);

  // A primary's backups read the log. A backup appends to it, and `work` applies that.
  ReplicationLog& log() { return log_; }
  void add_backup(std::uint32_t server, bool filled);
  bool fill_has_ended() const { return fill_has_ended_; }
  std::uint64_t bulk() const { return layout_.bulk(rank_); }

  // Nothing that was asked so far will be answered. What is in the log still happens.
  void forget_requests();
  // The log has no backups. Applies all of it. Workers then count their messages afresh, and repeat
  // what they have had no answer to.
  void begin_epoch(bool is_primary);

  // Sets the fields that count from the start of the job.
  void account(wire::ServerAccount& account) const;
  std::vector<TableSize> table_sizes() const { return sizes_of_tables(tables_); }

  // Requests for chunks that are not yet answered. Never more than one for each worker and chunk.
  std::size_t pending() const { return rounds_.pending() + outer_.pending() + tables_.pending(); }

 private:
  void declare(const wire::Declaration& declaration);
  void on_declaration(const wire::ToServer& header);
  void restore(const wire::CheckpointPart& part, std::span<const Payload> frames);
  LogEntry stamped(LogEntry entry) const;
  std::uint64_t take_turns(std::uint64_t elements);
  std::uint64_t apply_committed(std::uint64_t elements);
  void conclude(LogEntry entry);
  void follow(LogEntry entry);
  void record(const wire::Request& request, RequestReader& reader);
  void require_rounds_can_end() const;
  void measure_staleness(ChunkTask& task);
  void queue_answers(const ChunkTask& task);
  std::optional<Packet<wire::ToWorker>> next_chunks(int rank, ReplyQueue& replies,
                                                    std::uint64_t most_words);
  int async_workers() const { return sync_ ? 0 : workers_.active(); }

  int rank_;
  bool sync_;
  wire::Stamp stamp_;
  std::uint64_t memory_limit_;
  wire::CheckpointTerms checkpoint_terms_;
  wire::Declaration declared_;  // all keys
  ChunkLayout layout_;
  std::set<std::uint64_t> layouts_;  // its fingerprint after each key
  // Shared with payloads that borrow the weights.
  std::shared_ptr<PagePool> pool_ = std::make_shared<PagePool>();
  std::vector<ShardKey> keys_;
  WorkerTable workers_;
  Rounds rounds_;
  TaskBatch batch_;
  ReplicationLog log_;
  LoggedCollectives collectives_;
  bool is_primary_ = true;
  bool takes_repeats_ = false;  // it has begun a later epoch
  bool fill_has_ended_ = false;
  int declarations_in_log_ = 0;
  std::vector<Packet<wire::ToScheduler>> reports_;
  ShardTotals totals_;
  OuterRounds outer_;
  TableRounds tables_;
  Snapshots snapshots_;
};

}  // namespace paceline
