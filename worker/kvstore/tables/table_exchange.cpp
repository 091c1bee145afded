#include "worker/kvstore/tables/table_exchange.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/table/row_order.h"

namespace paceline {
namespace {

std::shared_ptr<LookUpState> make_look_up(TableInfo& table, RowIds ids, wire::RowArray array,
                                          std::uint32_t width) {
  DistinctIds distinct = distinct_ids(table, ids);
  auto state = std::make_shared<LookUpState>();
  state->table = &table;
  state->array = array;
  state->width = width;
  state->positions = std::move(distinct.positions);
  state->target = std::make_shared<FetchedRows>();
  state->target->rows.values.resize(distinct.ids.size() * width);
  state->target->rows.ids = std::move(distinct.ids);
  return state;
}

WrittenRows first_values(const TableInit& init) {
  if (!init.values) return {RowIds(), {}, init.spec.width};
  return {init.ids, *init.values, init.spec.width};
}

}  // namespace

// A table's change comes before its reads.
class TableExchange::Batch {
 public:
  using Kind = TableCalls::Part::Kind;

  template <typename Request>
  void add(const TableInfo& table, Kind kind, Request request) {
    batch.requests.emplace_back(std::move(request));
    if (!has(table)) parts.push_back({table.number, table.name, kind});
  }

  void add_fetch(std::shared_ptr<LookUpState> state, TableFetch::Kind kind) {
    add(*state->table, Kind::kRead, state->fetch(kind));
    fetched.push_back(std::move(state));
  }

  bool has(const TableInfo& table) const {
    return std::ranges::find(parts, table.number, &TableCalls::Part::table) != parts.end();
  }

  TableBatch batch;
  std::vector<TableCalls::Part> parts;
  LookUpStates fetched;
};

Ticket TableExchange::send(Batch batch) {
  if (batch.parts.empty()) return {};
  Ticket ticket = job_->tables().enter(std::move(batch.parts), batch.batch);
  for (const auto& state : batch.fetched) state->ticket = ticket;
  try {
    job_->cluster().start_tables(std::move(batch.batch));
  } catch (const std::exception&) {
    job_->on_failure(std::current_exception());
    throw;
  }
  return ticket;
}

std::optional<Ticket> TableExchange::obstacle(const TableInfo& table) const {
  return job_->tables().obstacle(table.number);
}

void TableExchange::await_room(const TableInfo& table) const {
  while (const std::optional<Ticket> oldest = obstacle(table)) oldest->wait();
}

// Tables.

std::vector<Table> TableExchange::init(std::span<const TableInit> inits, bool gives_values) {
  const auto turn = job_->take_turn();
  const auto& resumed = job_->welcome().checkpoints().tables();
  std::vector<wire::Key> keys;
  std::vector<TableInfo> infos;
  for (const TableInit& init : inits) {
    keys.push_back(declaration_of(init));
    restart_terms(init.key.name(), init.first);
    infos.push_back(
        {this, 0, init.key.name(), init.spec, init.optimizer, init.row_sparse_shape, init.type});
    if (gives_values && std::count(resumed.begin(), resumed.end(), init.key.name()) == 0)
      first_values(init).check(infos.back(), copies_);
  }
  std::vector<TableInfo>& added = infos_.emplace_back(std::move(infos));
  keys_->init_tables(keys, [&](std::uint32_t number, bool initialises) {
    for (TableInfo& table : added) table.number = number++;
    if (initialises) give_first_values(added, inits);
  });
  on_meeting();

  const std::lock_guard lock(listing_);
  for (TableInfo& table : added) by_name_.emplace(table.name, tables_.emplace_back(Table(table)));
  return {tables_.end() - std::ssize(added), tables_.end()};
}

void TableExchange::give_first_values(std::span<const TableInfo> tables,
                                      std::span<const TableInit> inits) {
  const auto& resumed = job_->welcome().checkpoints().tables();
  std::vector<Ticket> tickets;
  for (std::size_t i = 0; i < tables.size(); ++i) {
    const TableInfo& table = tables[i];
    // An answer is needed in any case: nothing may be restored to a shard that lacks the table.
    tickets.push_back(
        std::count(resumed.begin(), resumed.end(), table.name) > 0
            ? send_scans(table, counting_scans(table))
            : send_write(table, first_values(inits[i]), restart_terms(table.name, inits[i].first)));
  }
  for (const Ticket& ticket : tickets) ticket.wait();
}

Table TableExchange::find(const Key& key) const {
  const std::lock_guard lock(listing_);
  const auto found = by_name_.find(key.name());
  if (found != by_name_.end()) return found->second;
  if (!keys_->keys().has_dense(key)) fail("key '{}' was never initialised", key.name());
  fail<UsageError>(
      "key '{}' is dense, so it is pushed and pulled whole.\n  For rows, initialise it with a "
      "row-sparse value, or as a table.",
      key.name());
}

std::vector<Table> TableExchange::all() const {
  const std::lock_guard lock(listing_);
  return tables_;
}

TableInfo& TableExchange::info_of(const Table& table) const {
  if (table.info_->exchange != this)
    fail<UsageError>("table '{}' belongs to another store", table.name());
  return *table.info_;
}

// Look-ups and pushes.

std::vector<LookUp> TableExchange::look_up(std::span<const RowRequest> requests,
                                           const LookUpOptions& options) {
  LookUpStates states;
  std::vector<LookUp> look_ups;
  for (const auto& [table, ids] : requests) {
    states.push_back(make_look_up(info_of(table), ids, wire::ROW_VALUES, table.spec().width));
    states.back()->training = options.training;
    look_ups.push_back(LookUp(states.back()));
  }
  store_->start_call([&] { return fetch(states, options); });
  return look_ups;
}

LookUp TableExchange::read_state(TableInfo& table, RowIds ids, const StateArray& array) {
  const auto state = make_look_up(table, ids, array.array, array.width);
  state->optimizer = array.optimizer;
  store_->start_call([&] { return fetch({state}, {}); });
  return LookUp(state);
}

Ticket TableExchange::fetch(const LookUpStates& states, const LookUpOptions& options) {
  for (const auto& state : states) await_room(*state->table);
  const std::lock_guard lock(ordering_);
  const auto kind = options.ahead ? open_.add(states, options.training) : TableFetch::Kind::kAll;
  Batch batch;
  for (const auto& state : states) {
    batch.add_fetch(state, kind);
    state->settled = !options.ahead;
  }
  return send(std::move(batch));
}

Ticket TableExchange::settle(LookUpState& state) {
  return store_->start_call([&] {
    const std::lock_guard lock(ordering_);
    if (state.settled) return state.ticket;
    Batch batch;
    for (auto& stale : open_.on_wait(state))
      batch.add_fetch(std::move(stale), TableFetch::Kind::kRefresh);
    send(std::move(batch));
    state.settled = true;
    return state.ticket;
  });
}

void TableExchange::on_meeting() {
  const std::lock_guard lock(ordering_);
  open_.on_meeting();
}

Ticket TableExchange::push(std::span<const RowPush> pushes) {
  return store_->start_call([&] {
    if (pushes.empty()) return Ticket();
    const Optimizer of_store = keys_->keys().optimizer();
    Batch batch;
    for (const RowPush& push : pushes) {
      const TableInfo& table = info_of(push.table);
      if (batch.has(table)) fail<UsageError>("table '{}' is in one push twice", table.name);
      TableChange change{push_terms(table, push, of_store, job_->type().async)};
      change.rows = std::make_shared<const Rows>(
          push.weight > 0 ? pushed_rows(table, push.parts, copies_) : Rows());
      batch.add(table, Batch::Kind::kPush, std::move(change));
    }
    store_->before_push(pushes.front().table.name());
    for (const RowPush& push : pushes) await_room(*push.table.info_);

    const std::lock_guard lock(ordering_);
    for (const RowPush& push : pushes) {
      for (auto& next : open_.on_push(push.table.info_->number))
        batch.add_fetch(std::move(next), TableFetch::Kind::kRefresh);
    }
    return send(std::move(batch));
  });
}

void TableExchange::row_sparse_pull(const Key& key, const Outputs& outputs, RowIds ids) {
  const RowRequest request{find(key), ids};
  const TableInfo& table = *request.table.info_;
  if (outputs.empty()) fail<UsageError>("a pull of key '{}' has no output", table.name);
  for (const MutableTensorView& output : outputs)
    check_whole_output(table, table.spec.width, output);
  const LookUp rows = look_up({&request, 1}, {}).front();
  for (const MutableTensorView& output : outputs) rows.scatter(output);
}

// Calls outside rounds.

Ticket TableExchange::write(const TableInfo& table, const WrittenRows& rows,
                            const wire::RowWrite& terms) {
  return store_->start_call([&] {
    rows.check(table, copies_);
    store_->before_write();
    return send_write(table, rows, terms);
  });
}

Ticket TableExchange::send_write(const TableInfo& table, const WrittenRows& rows,
                                 const wire::RowWrite& terms) {
  Ticket last;
  wire::RowChange next;
  next.set_table(table.number);
  *next.mutable_write() = terms;
  for (std::size_t index = 0; index < rows.pieces(); ++index) {
    for (Rows& part : divide_write(table, rows.piece(index, copies_))) {
      Batch batch;
      batch.add(table, Batch::Kind::kWrite,
                TableChange{next, std::make_shared<const Rows>(std::move(part))});
      next.mutable_write()->clear_restart();
      await_room(table);
      const std::lock_guard lock(ordering_);
      open_.on_write(table.number);
      last = send(std::move(batch));
    }
  }
  return last;
}

Ticket TableExchange::send_scans(const TableInfo& table, std::span<const TableScan> scans) {
  Batch batch;
  for (const TableScan& scan : scans) batch.add(table, Batch::Kind::kRead, scan);
  const std::lock_guard lock(ordering_);
  return send(std::move(batch));
}

std::vector<TableScan> TableExchange::counting_scans(const TableInfo& table) const {
  std::vector<TableScan> scans(job_->welcome().servers_size());
  int shard = 0;
  for (TableScan& scan : scans)
    scan = {.table = table.number, .shard = shard++, .target = std::make_shared<ScannedRows>()};
  return scans;
}

std::uint64_t TableExchange::count(const TableInfo& table) {
  const std::vector<TableScan> scans = counting_scans(table);
  store_->start_call([&] { return send_scans(table, scans); }).wait();
  std::uint64_t rows = 0;
  for (const TableScan& scan : scans) rows += scan.target->rows_held;
  return rows;
}

ScannedPiece TableExchange::scan(const TableInfo& table, std::optional<std::int64_t> after) {
  // It wraps to zero after the last place of all.
  const std::uint64_t place = after ? place_of(static_cast<std::uint64_t>(*after)) + 1 : 0;
  if (after && place == 0) return {};
  const int shards = job_->welcome().servers_size();
  for (int shard = shard_of_partition(partition_at(place), shards); shard < shards; ++shard) {
    const TableScan scan{table.number, shard, place,
                         static_cast<std::uint32_t>(rows_per_piece(table.spec.width)),
                         std::make_shared<ScannedRows>()};
    store_->start_call([&] { return send_scans(table, {&scan, 1}); }).wait();
    auto& [ids, values] = scan.target->rows;
    if (!ids.empty()) return {{ids.begin(), ids.end()}, std::move(values)};
  }
  return {};
}

}  // namespace paceline
