#pragma once

// What a store asks of its tables. Lists of ids are in the order of common/table/row_order.h.

#include <cstdint>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "common/table/rows.h"
#include "proto/tables.pb.h"

namespace paceline {

// Where fetched rows arrive. The client may write to it until the fetch's batch is done.
struct FetchedRows {
  Rows rows;                            // the caller gives the ids, and room for the values
  std::vector<std::uint64_t> versions;  // by shard: the client's own record, for a refresh
  std::uint64_t steps = 0;              // the updates that made the table's state
};

struct TableFetch {
  enum class Kind : std::uint8_t {
    kAll,
    kAhead,    // leaves out rows that will probably change, so a refresh must follow
    kRefresh,  // brings up to date what earlier fetches, done or not, have put in `target`
  };

  std::uint32_t table = 0;  // the number of its key
  Kind kind = Kind::kAll;
  wire::RowArray array = wire::ROW_VALUES;  // state that the table lacks leaves the target as it is
  bool training = false;
  std::shared_ptr<FetchedRows> target;
  wire::RowOptimizer optimizer;  // whose state it asks for
};

struct TableChange {
  wire::RowChange terms;  // without ids, `more` and a number
  std::shared_ptr<const Rows> rows;
};

struct ScannedRows {
  Rows rows;
  std::uint64_t rows_held = 0;
};

// The next rows that one shard holds. Shards hold ascending runs of places.
struct TableScan {
  std::uint32_t table = 0;
  int shard = 0;
  std::uint64_t first_place = 0;
  std::uint32_t most_rows = 0;  // up to `rows_per_piece`
  std::shared_ptr<ScannedRows> target;
};

using TableRequest = std::variant<TableFetch, TableChange, TableScan>;

inline std::uint32_t table_of(const TableRequest& request) {
  if (const auto* fetch = std::get_if<TableFetch>(&request)) return fetch->table;
  if (const auto* scan = std::get_if<TableScan>(&request)) return scan->table;
  return std::get<TableChange>(request).terms.table();
}

// Requests that travel together. Those of one table take effect in the order made, over batches
// too, except that a fetch ahead may see later changes. In sync mode a push is done when its round
// has been applied.
struct TableBatch {
  std::vector<TableRequest> requests;
  // Called on the client's thread, and must not block. If the job fails, it may never be called.
  std::function<void()> on_done;
  // Likewise, and before that, for each change that all shards have made. It may be empty.
  std::function<void(std::uint32_t table)> on_changed;
};

}  // namespace paceline
