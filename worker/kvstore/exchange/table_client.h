#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "common/protocol/row_pieces.h"
#include "common/table/row_order.h"
#include "proto/exchange.pb.h"
#include "worker/kvstore/exchange/table_batch.h"

namespace paceline {

// The part of a Client that carries rows. Each request is kept until its shard has answered all of
// it, and is made again from its start if the shard fails over.
class TableClient {
 public:
  explicit TableClient(int shards) : shards_(shards) {}

  void declare(std::uint32_t key, const wire::Table& table) { tables_[key].width = table.width(); }
  void start(TableBatch batch);
  void begin_epoch(int shard);

  bool has_requests(int shard) const { return !shards_[shard].ready.empty(); }
  // Adds requests to a message that has no others: one piece, and more until they reach `words`.
  void fill(int shard, std::uint64_t words, Packet<wire::ToServer>& packet);

  // Throws Error for a reply that makes no sense.
  void receive(int shard, const Packet<wire::ToWorker>& packet);

  bool idle() const { return open_batches_ == 0; }

 private:
  struct Table {
    std::uint32_t width = 0;
    std::uint64_t changes = 0;  // that have been started
  };
  struct OpenBatch {
    TableBatch batch;
    std::size_t unanswered = 0;  // shares
    std::vector<int> done;       // shares, by request
  };
  // One shard's share of a request.
  struct Share {
    std::shared_ptr<OpenBatch> origin;
    std::size_t index = 0;      // in the batch
    std::uint64_t changes = 0;  // to its table, up to and including it
    RowRun run;
    // Since the shard's epoch began.
    std::optional<ChangeCutter> cutter;
    std::size_t rows_asked = 0;
    std::size_t rows_answered = 0;
    std::optional<std::uint64_t> version;  // the oldest of its answers

    const TableRequest& request() const { return origin->batch.requests[index]; }
  };
  // The shares of one table, in the order made.
  struct Queue {
    std::list<Share> sent;
    std::list<Share> unsent;
    bool is_ready = false;
  };
  // A piece of a fetch, or a scan.
  struct Question {
    std::uint32_t table = 0;
    std::list<Share>::iterator share;
    RowRun run;
  };
  struct Shard {
    std::map<std::uint32_t, Queue> queues;  // by table
    std::deque<std::uint32_t> ready;        // tables whose next share may go
    std::map<std::uint64_t, Question> questions;
    std::uint64_t serials = 0;
  };

  void add_shares(const std::shared_ptr<OpenBatch>& origin, std::size_t index);
  static bool may_send_next(const Queue& queue);
  static void wake(Shard& shard, std::uint32_t table);
  // These add one piece, and return whether it was the share's last.
  static bool add_change(Share& share, Packet<wire::ToServer>& packet);
  bool add_fetch(int shard, std::list<Share>::iterator share, wire::RowFetch& fetch);
  bool add_scan(int shard, std::list<Share>::iterator share, wire::RowScan& scan);
  void take_answer(int shard, const wire::RowAnswer& answer, std::span<const Payload>& frames);
  void finish(Shard& shard, std::uint32_t table, std::list<Share>::iterator share);

  std::map<std::uint32_t, Table> tables_;  // by key
  std::vector<Shard> shards_;
  std::size_t open_batches_ = 0;
};

}  // namespace paceline
