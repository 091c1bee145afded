#include "worker/kvstore/tables/table_terms.h"

#include <cmath>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/wire_conversion.h"

namespace paceline {
namespace {

[[noreturn]] void refuse_store_optimizer(const TableInfo& table, const Optimizer& optimizer,
                                         const char* reason) {
  fail<UsageError>(
      "the store's optimizer, {}, cannot update the rows of '{}': {}.\n  Set another, or give the "
      "table or the push a RowOptimizer.",
      describe(optimizer), table.name, reason);
}

RowRule row_rule_of(const TableInfo& table, const Optimizer& optimizer) {
  switch (optimizer.rule) {
    case UpdateRule::kAssign:
      return RowRule::kAssign;
    case UpdateRule::kSgd:
      return RowRule::kSgd;
    case UpdateRule::kNag:
      return RowRule::kNag;
    case UpdateRule::kAdam:  // it too adds epsilon before the bias correction
      return RowRule::kSparseAdam;
    default:
      refuse_store_optimizer(table, optimizer, "only sgd, nag and adam have a form for rows");
  }
}

RowOptimizer by_rows(const TableInfo& table, const Optimizer& optimizer, bool async) {
  if (optimizer.skips_overflow)
    refuse_store_optimizer(table, optimizer, "rows are in no step that an overflow could skip");
  if (async && optimizer.compensates_staleness)
    refuse_store_optimizer(table, optimizer, "the staleness of rows is not compensated");
  RowOptimizer rows{.rule = row_rule_of(table, optimizer), .rescale = optimizer.rescale};
  if (rows.rule == RowRule::kAssign) return rows;
  rows.learning_rate = optimizer.learning_rate;
  rows.weight_decay = optimizer.weight_decay;
  if (rows.rule == RowRule::kSparseAdam) {
    rows.beta1 = optimizer.beta1;
    rows.beta2 = optimizer.beta2;
    rows.epsilon = optimizer.epsilon;
  } else {
    rows.momentum = optimizer.momentum;
  }
  return rows;
}

void check_own_optimizer(const std::string& table, const RowOptimizer& optimizer) {
  validate(optimizer, table);
  if (optimizer.learning_rate < 0) {
    fail<UsageError>("table '{}': the learning rate must not be negative, as {} is", table,
                     optimizer.learning_rate);
  }
}

wire::RowChange::Divisor divisor_of(Reduction reduction) {
  if (reduction == Reduction::kSum) return wire::RowChange::NOTHING;
  return reduction == Reduction::kMean ? wire::RowChange::WEIGHTS : wire::RowChange::WORKERS;
}

}  // namespace

wire::Key declaration_of(const TableInit& init) {
  const std::string& name = init.key.name();
  validate(init.spec, name);
  if (init.optimizer) check_own_optimizer(name, *init.optimizer);
  if (init.ids && !init.values) fail<UsageError>("table '{}' is given ids, but no values", name);
  const Shape& shape = init.row_sparse_shape;
  if (!shape.empty() && (init.spec.rows != shape.front() ||
                         element_count(Shape(shape.begin() + 1, shape.end())) != init.spec.width)) {
    fail<UsageError>("the shape of the row-sparse key '{}' is not that of its table", name);
  }
  wire::Key key;
  key.set_name(name);
  key.set_type(static_cast<wire::Key::Type>(init.type));
  key.add_shape(0);
  key.set_unsaved(!init.saved);
  *key.mutable_table() = to_wire(init.spec);
  key.mutable_row_sparse_shape()->Assign(shape.begin(), shape.end());
  return key;
}

wire::RowChange push_terms(const TableInfo& table, const RowPush& push, const Optimizer& of_store,
                           bool async) {
  if (!std::isfinite(static_cast<float>(push.weight)) || push.weight < 0) {
    fail<UsageError>("a push of table '{}' has weight {}, which must be zero or more", table.name,
                     push.weight);
  }
  const std::optional<RowOptimizer>& own = push.optimizer ? push.optimizer : table.optimizer;
  const RowOptimizer optimizer = own ? *own : by_rows(table, of_store, async);
  own ? check_own_optimizer(table.name, optimizer) : validate(optimizer, table.name);
  if (async && optimizer.rule == RowRule::kAssign) {
    fail<UsageError>(
        "an async store has no rounds to sum, so call set_optimizer before pushing rows of '{}'",
        table.name);
  }
  wire::RowChange terms;
  terms.set_table(table.number);
  *terms.mutable_push() = to_wire(optimizer);
  terms.set_weight(push.weight);
  terms.set_divisor(divisor_of(push.reduction));
  return terms;
}

wire::RowWrite restart_terms(const std::string& table, const FirstRows& first) {
  if (!std::isfinite(first.scale) || first.scale < 0) {
    fail<UsageError>("the first rows of table '{}' have scale {}, which must be zero or more",
                     table, first.scale);
  }
  wire::RowWrite terms;
  *terms.mutable_restart() = to_wire(first);
  return terms;
}

StateArray state_array(const TableInfo& table, int array, const RowOptimizer& optimizer) {
  validate(optimizer, table.name);
  const StateShape shape = state_shape(optimizer, table.spec.width);
  if (array < 0 || static_cast<std::uint32_t>(array) >= shape.arrays) {
    fail<UsageError>("table '{}' has no state number {}: that optimizer keeps {}", table.name,
                     array, format_count(shape.arrays, "array"));
  }
  return {array == 0 ? wire::ROW_STATE_0 : wire::ROW_STATE_1, shape.width, to_wire(optimizer)};
}

}  // namespace paceline
