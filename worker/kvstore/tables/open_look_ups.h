#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "worker/kvstore/exchange/table_batch.h"
#include "worker/kvstore/tables/table_info.h"

namespace paceline {

// What the copies of a LookUp share.
struct LookUpState {
  TableInfo* table = nullptr;
  wire::RowArray array = wire::ROW_VALUES;
  wire::RowOptimizer optimizer;  // whose state that is
  std::uint32_t width = 0;
  bool training = false;
  std::vector<std::int64_t> positions;
  std::shared_ptr<FetchedRows> target;

  // No further fetch is made, and the fields below no longer change.
  std::atomic<bool> settled = false;
  Ticket ticket;                            // of the last fetch
  std::optional<std::uint64_t> current_at;  // the moment of its table whose rows that one brings
  std::shared_ptr<const std::vector<std::weak_ptr<LookUpState>>> of_call;

  TableFetch fetch(TableFetch::Kind kind) const {
    return {table->number, kind, array, training, target, optimizer};
  }
};

using LookUpStates = std::vector<std::shared_ptr<LookUpState>>;

// The look-ups that were made ahead and have not been waited for. It tells which to refresh when,
// and takes it that the caller does. It keeps none of them alive. For one thread at a time.
class OpenLookUps {
 public:
  explicit OpenLookUps(bool async) : async_(async) {}

  // Those of one call. Returns the kind of their first fetch.
  TableFetch::Kind add(const LookUpStates& states, bool training);

  // This worker changes the table. Right behind a push, its look-ups of the oldest call are due.
  void on_write(std::uint32_t table) { ++tables_[table].changes; }
  LookUpStates on_push(std::uint32_t table);
  // It has met the other workers, who may have written to any table before.
  void on_meeting() { ++meetings_; }

  // For a wait on `state`: none if that is current, and else all of its call that are not.
  LookUpStates on_wait(const LookUpState& state);

 private:
  struct OfTable {
    std::uint64_t changes = 0;
    std::deque<std::weak_ptr<LookUpState>> open;  // the oldest first
  };

  // Grows whenever the table may have changed for this worker.
  std::uint64_t moment(std::uint32_t table) { return tables_[table].changes + meetings_; }
  // Leaves out those that have been dropped or waited for.
  std::deque<std::weak_ptr<LookUpState>>& open_of(std::uint32_t table);

  bool async_;
  std::uint64_t meetings_ = 0;
  std::unordered_map<std::uint32_t, OfTable> tables_;
};

}  // namespace paceline
