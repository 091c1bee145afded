#include "common/protocol/table_conversion.h"

#include <cmath>
#include <string>

#include "common/base/error.h"

namespace paceline {

static_assert(static_cast<int>(RowRule::kSparseAdam) == wire::RowOptimizer::Rule_MAX);
static_assert(static_cast<int>(FirstRows::Kind::kUniform) == wire::FirstRows::Kind_MAX);

wire::Table to_wire(const TableSpec& spec) {
  wire::Table message;
  message.set_rows(spec.rows.value_or(0));
  message.set_width(spec.width);
  message.set_admit_after(spec.admit_after);
  message.set_memory_limit(spec.memory_limit);
  return message;
}

wire::FirstRows to_wire(const FirstRows& first) {
  wire::FirstRows message;
  message.set_kind(static_cast<wire::FirstRows::Kind>(first.kind));
  message.set_scale(first.scale);
  message.set_seed(first.seed);
  return message;
}

wire::RowOptimizer to_wire(const RowOptimizer& optimizer) {
  wire::RowOptimizer message;
  message.set_rule(static_cast<wire::RowOptimizer::Rule>(optimizer.rule));
  message.set_learning_rate(optimizer.learning_rate);
  message.set_momentum(optimizer.momentum);
  message.set_weight_decay(optimizer.weight_decay);
  message.set_beta1(optimizer.beta1);
  message.set_beta2(optimizer.beta2);
  message.set_epsilon(optimizer.epsilon);
  message.set_rate_decay(optimizer.rate_decay);
  message.set_initial_accumulator(optimizer.initial_accumulator);
  message.set_rescale(optimizer.rescale);
  return message;
}

TableSpec from_wire(const wire::Table& table) {
  TableSpec spec{.width = table.width(),
                 .admit_after = table.admit_after(),
                 .memory_limit = table.memory_limit()};
  if (table.rows() != 0) spec.rows = table.rows();
  const std::string flaw = find_flaw(spec);
  if (!flaw.empty()) fail("a table is declared wrongly: {}", flaw);
  return spec;
}

FirstRows from_wire(const wire::FirstRows& first) {
  if (!wire::FirstRows::Kind_IsValid(first.kind())) {
    fail("a table's first rows are of unknown kind {}", static_cast<int>(first.kind()));
  }
  if (!std::isfinite(first.scale()) || first.scale() < 0) {
    fail("the scale of a table's first rows must be finite and not negative, not {}",
         first.scale());
  }
  return {static_cast<FirstRows::Kind>(first.kind()), first.scale(), first.seed()};
}

RowOptimizer from_wire(const wire::RowOptimizer& optimizer) {
  if (!wire::RowOptimizer::Rule_IsValid(optimizer.rule())) {
    fail("a table's optimizer has unknown rule {}", static_cast<int>(optimizer.rule()));
  }
  const RowOptimizer read{.rule = static_cast<RowRule>(optimizer.rule()),
                          .learning_rate = optimizer.learning_rate(),
                          .momentum = optimizer.momentum(),
                          .weight_decay = optimizer.weight_decay(),
                          .beta1 = optimizer.beta1(),
                          .beta2 = optimizer.beta2(),
                          .epsilon = optimizer.epsilon(),
                          .rate_decay = optimizer.rate_decay(),
                          .initial_accumulator = optimizer.initial_accumulator(),
                          .rescale = optimizer.rescale()};
  const std::string flaw = find_flaw(read);
  if (!flaw.empty()) fail("a table's optimizer is wrong: {}", flaw);
  return read;
}

}  // namespace paceline
