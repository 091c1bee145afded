#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/kvstore/calls/key_exchange.h"
#include "worker/kvstore/tables/given_rows.h"
#include "worker/kvstore/tables/open_look_ups.h"
#include "worker/kvstore/tables/table_terms.h"

namespace paceline {

// A store's tables. It turns the calls on them into batches for the cluster. KVStore and Table have
// the contracts. Any thread may call.
class TableExchange {
 public:
  // What the store does about every call, as for dense keys. Each may throw to refuse it.
  class Store {
   public:
    virtual ~Store() = default;
    virtual Ticket start_call(const std::function<Ticket()>& action) = 0;
    // These two are called within such an action.
    virtual void before_push(const std::string& key) = 0;
    virtual void before_write() = 0;
  };

  // All must outlive this.
  TableExchange(Store& store, JobConnection& job, KeyExchange& keys)
      : store_(&store),
        job_(&job),
        keys_(&keys),
        copies_(*job.accounts()),
        open_(job.type().async) {}

  // Only a worker that `gives_values`, as the first does, has its first values checked.
  std::vector<Table> init(std::span<const TableInit> inits, bool gives_values);
  Table find(const Key& key) const;
  std::vector<Table> all() const;

  std::vector<LookUp> look_up(std::span<const RowRequest> requests, const LookUpOptions& options);
  Ticket settle(LookUpState& state);
  Ticket push(std::span<const RowPush> pushes);
  void row_sparse_pull(const Key& key, const Outputs& outputs, RowIds ids);
  // After a barrier or a regroup.
  void on_meeting();

  Ticket write(const TableInfo& table, const WrittenRows& rows, const wire::RowWrite& terms);
  LookUp read_state(TableInfo& table, RowIds ids, const StateArray& array);
  std::uint64_t count(const TableInfo& table);
  ScannedPiece scan(const TableInfo& table, std::optional<std::int64_t> after);
  std::optional<Ticket> obstacle(const TableInfo& table) const;

  RowCopies& copies() { return copies_; }

 private:
  class Batch;

  TableInfo& info_of(const Table& table) const;
  void give_first_values(std::span<const TableInfo> tables, std::span<const TableInit> inits);
  Ticket fetch(const LookUpStates& states, const LookUpOptions& options);
  Ticket send_write(const TableInfo& table, const WrittenRows& rows, const wire::RowWrite& terms);
  Ticket send_scans(const TableInfo& table, std::span<const TableScan> scans);
  std::vector<TableScan> counting_scans(const TableInfo& table) const;
  void await_room(const TableInfo& table) const;
  // With `ordering_` held.
  Ticket send(Batch batch);

  Store* store_;
  JobConnection* job_;
  KeyExchange* keys_;
  RowCopies copies_;
  // Kept while a batch is started, so that `open_` sees them in the cluster's order.
  std::mutex ordering_;
  OpenLookUps open_;
  std::deque<std::vector<TableInfo>> infos_;  // by init, which take turns
  mutable std::mutex listing_;
  std::vector<Table> tables_;  // those whose init has ended
  std::map<std::string, Table> by_name_;
};

}  // namespace paceline
