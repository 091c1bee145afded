#pragma once

// Tables: rows under 64-bit ids, which live on the servers. KVStore has the calls that take many.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/table/first_rows.h"
#include "common/table/row_optimizer.h"
#include "common/table/table_spec.h"
#include "worker/kvstore/requests.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

class LookUp;
class TableExchange;
struct LookUpState;
struct TableInfo;

// On the host, and in any order. A growing table takes negative ones too.
using RowIds = std::span<const std::int64_t>;

// A row for each id. Calls copy these before they return, also from a device.
struct RowValues {
  RowIds ids;
  TensorView values;
};

struct TableInit {
  Key key;
  TableSpec spec;
  std::optional<RowOptimizer> optimizer;  // none: the store's
  // Only worker 0's count of these three. `values` are the rows of `ids`, or without those, all.
  FirstRows first;
  std::optional<TensorView> values;
  std::optional<RowIds> ids;
  bool saved = true;  // false: the model file lacks the table
  // `row_sparse_key` sets these two.
  Shape row_sparse_shape;
  DType type = DType::kFloat32;
};

// MXNet's row-sparse key: a table that stands for a tensor of `shape`, and of the type of `rows`.
// Its other rows start as zeros.
TableInit row_sparse_key(const Key& key, const Shape& shape, const RowValues& rows);

struct ScannedPiece {
  std::vector<std::int64_t> ids;
  std::vector<float> values;
};

// Stands for a table while its store lives, and may be copied. Its calls are for one worker alone,
// and in no round. Other workers see a write once this one has been at a barrier with them.
class Table {
 public:
  const std::string& name() const;
  const TableSpec& spec() const;
  const Shape& row_sparse_shape() const;  // empty unless it is a row-sparse key
  DType type() const;

  // Sets rows, whose ids differ. Many go in pieces, and the call then waits for all but the last.
  Ticket write(const RowValues& rows) const;
  Ticket write_all(TensorView values) const;  // of a table with a fixed number of rows
  // Sets array 0 or 1 of their state under `optimizer`, which `steps` updates have made.
  Ticket write_state(int array, const RowValues& rows, const RowOptimizer& optimizer,
                     std::uint64_t steps) const;
  // Drops all rows and their state.
  Ticket restart(const FirstRows& first) const;

  // Zeros, if the table has no state of that shape.
  LookUp read_state(int array, RowIds ids, const RowOptimizer& optimizer) const;

  // These two wait, and are about the rows that have been pushed or written. A scan gives a bounded
  // number: the first in the store's order, or those that follow an id. At the end it gives none.
  std::uint64_t count() const;
  ScannedPiece scan(std::optional<std::int64_t> after = std::nullopt) const;

  // The call that a further one would first wait for, if kMostCallsPerKey are unfinished.
  std::optional<Ticket> obstacle() const;

 private:
  friend class LookUp;
  friend class TableExchange;
  explicit Table(TableInfo& info) : info_(&info) {}

  TableInfo* info_;
};

struct RowRequest {
  Table table;
  RowIds ids;  // may repeat
};

struct LookUpOptions {
  // A push of these rows is to follow. In a growing table, an id that it will admit then has its
  // first values, and not zeros.
  bool training = false;
  // The rows start to travel now, but are those that a plain look-up would give at the first wait.
  bool ahead = false;
};

// The rows of some ids, each once. Copies share all. It may be dropped at any time, and its arrays
// may outlive the store.
class LookUp {
 public:
  Table table() const;
  RowIds ids() const;  // in the store's order, which pushes take fastest
  std::span<const std::int64_t> positions() const;  // for each id given: its index in `ids`
  std::uint32_t width() const;

  // Begins the wait. From then on, later changes no longer reach the rows.
  Ticket ticket() const;

  // These wait.
  std::span<float> rows() const;
  std::uint64_t steps() const;  // the updates that made the table's state
  // Fills a tensor of all rows of a fixed table, with zeros for the other ids.
  void scatter(MutableTensorView output) const;

 private:
  friend class TableExchange;
  explicit LookUp(std::shared_ptr<LookUpState> state) : state_(std::move(state)) {}

  std::shared_ptr<LookUpState> state_;
};

struct RowPush {
  Table table;
  // The rows of equal ids are summed, in the order given. With none, the push still counts.
  std::vector<RowValues> parts;
  std::optional<RowOptimizer> optimizer;  // for this push, in place of the table's or the store's
  double weight = 1;                      // as in PushOptions
  Reduction reduction = Reduction::kSum;
};

}  // namespace paceline
