#include "worker/kvstore/table.h"

#include "common/base/error.h"
#include "worker/kvstore/tables/table_exchange.h"

namespace paceline {

TableInit row_sparse_key(const Key& key, const Shape& shape, const RowValues& rows) {
  if (shape.empty()) fail<UsageError>("the row-sparse key '{}' needs an axis of rows", key.name());
  const std::uint64_t width = element_count(Shape(shape.begin() + 1, shape.end()));
  if (width > kMostTableWidth) {
    fail<UsageError>("a row of key '{}' has {} elements; the limit is {}", key.name(), width,
                     kMostTableWidth);
  }
  return {.key = key,
          .spec = {.rows = shape.front(), .width = static_cast<std::uint32_t>(width)},
          .values = rows.values,
          .ids = rows.ids,
          .row_sparse_shape = shape,
          .type = rows.values.type};
}

const std::string& Table::name() const { return info_->name; }
const TableSpec& Table::spec() const { return info_->spec; }
const Shape& Table::row_sparse_shape() const { return info_->row_sparse_shape; }
DType Table::type() const { return info_->type; }

Ticket Table::write(const RowValues& rows) const {
  return info_->exchange->write(*info_, {rows.ids, rows.values, info_->spec.width}, {});
}

Ticket Table::write_all(TensorView values) const {
  return info_->exchange->write(*info_, {std::nullopt, values, info_->spec.width}, {});
}

Ticket Table::write_state(int array, const RowValues& rows, const RowOptimizer& optimizer,
                          std::uint64_t steps) const {
  const StateArray state = state_array(*info_, array, optimizer);
  wire::RowWrite terms;
  terms.set_array(state.array);
  *terms.mutable_optimizer() = to_wire(optimizer);
  terms.set_steps(steps);
  return info_->exchange->write(*info_, {rows.ids, rows.values, state.width}, terms);
}

Ticket Table::restart(const FirstRows& first) const {
  return info_->exchange->write(*info_, {RowIds(), {}, info_->spec.width},
                                restart_terms(info_->name, first));
}

LookUp Table::read_state(int array, RowIds ids, const RowOptimizer& optimizer) const {
  return info_->exchange->read_state(*info_, ids, state_array(*info_, array, optimizer));
}

std::uint64_t Table::count() const { return info_->exchange->count(*info_); }

ScannedPiece Table::scan(std::optional<std::int64_t> after) const {
  return info_->exchange->scan(*info_, after);
}

std::optional<Ticket> Table::obstacle() const { return info_->exchange->obstacle(*info_); }

Table LookUp::table() const { return Table(*state_->table); }
RowIds LookUp::ids() const { return as_signed(state_->target->rows.ids); }
std::span<const std::int64_t> LookUp::positions() const { return state_->positions; }
std::uint32_t LookUp::width() const { return state_->width; }

Ticket LookUp::ticket() const {
  return state_->settled ? state_->ticket : state_->table->exchange->settle(*state_);
}

std::span<float> LookUp::rows() const {
  ticket().wait();
  return state_->target->rows.values;
}

std::uint64_t LookUp::steps() const {
  ticket().wait();
  return state_->target->steps;
}

void LookUp::scatter(MutableTensorView output) const {
  const TableInfo& table = *state_->table;
  check_whole_output(table, state_->width, output);
  ticket().wait();
  table.exchange->copies().scatter(state_->target->rows.view(), state_->width, output);
}

}  // namespace paceline
