#include "common/protocol/wire_conversion.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "common/base/error.h"
#include "common/tensor/dtype.h"

namespace paceline {
namespace {

std::string describe_table_key(const wire::Key& key) {
  const wire::Table& table = key.table();
  std::string text = fmt::format("'{}', ", key.name());
  if (!key.row_sparse_shape().empty()) {
    text += fmt::format("row-sparse {} ({})", name_of(static_cast<DType>(key.type())),
                        fmt::join(key.row_sparse_shape(), ", "));
  } else if (table.rows() > 0) {
    text += fmt::format("a table of {} rows of width {}", table.rows(), table.width());
  } else {
    text += fmt::format("a growing table of width {}", table.width());
  }
  if (table.admit_after() > 1)
    text += fmt::format(", which admits an id after {} sightings", table.admit_after());
  if (table.memory_limit() > 0) text += fmt::format(", in {} bytes", table.memory_limit());
  if (key.unsaved()) text += ", not saved";
  return text;
}

}  // namespace

static_assert(static_cast<int>(UpdateRule::kOuterStep) == wire::Optimizer::OUTER_STEP);
static_assert(static_cast<int>(DType::kBFloat16) == wire::Key::BFLOAT16);

wire::Optimizer to_wire(const Optimizer& optimizer) {
  wire::Optimizer out;
  out.set_rule(static_cast<wire::Optimizer::Rule>(optimizer.rule));
  out.set_learning_rate(optimizer.learning_rate);
  out.set_momentum(optimizer.momentum);
  out.set_weight_decay(optimizer.weight_decay);
  out.set_beta1(optimizer.beta1);
  out.set_beta2(optimizer.beta2);
  out.set_epsilon(optimizer.epsilon);
  out.set_rescale(optimizer.rescale);
  out.set_skips_overflow(optimizer.skips_overflow);
  out.set_compensates_staleness(optimizer.compensates_staleness);
  out.set_rounds_as_torch(optimizer.rounds_as_torch);
  return out;
}

Optimizer from_wire(const wire::Optimizer& optimizer) {
  if (!wire::Optimizer::Rule_IsValid(optimizer.rule())) {
    fail("unknown update rule {}", static_cast<int>(optimizer.rule()));
  }
  return {.rule = static_cast<UpdateRule>(optimizer.rule()),
          .learning_rate = optimizer.learning_rate(),
          .momentum = optimizer.momentum(),
          .weight_decay = optimizer.weight_decay(),
          .beta1 = optimizer.beta1(),
          .beta2 = optimizer.beta2(),
          .epsilon = optimizer.epsilon(),
          .rescale = optimizer.rescale(),
          .skips_overflow = optimizer.skips_overflow(),
          .compensates_staleness = optimizer.compensates_staleness(),
          .rounds_as_torch = optimizer.rounds_as_torch()};
}

void set_layout(wire::Key& key, const TensorLayout& layout) {
  key.mutable_shape()->Assign(layout.shape.begin(), layout.shape.end());
  key.mutable_axis_order()->Assign(layout.axis_order.begin(), layout.axis_order.end());
  key.mutable_file_shape()->Assign(layout.file_shape.begin(), layout.file_shape.end());
}

TensorLayout layout_of(const wire::Key& key) {
  TensorLayout layout{{key.shape().begin(), key.shape().end()},
                      {key.axis_order().begin(), key.axis_order().end()},
                      {key.file_shape().begin(), key.file_shape().end()}};
  validate(layout);
  return layout;
}

std::string describe(const Optimizer& optimizer) {
  if (optimizer.rule == UpdateRule::kAssign) return "no optimizer";
  const bool adam = is_adam(optimizer.rule);
  const std::string moments = adam ? fmt::format("betas {} and {}, epsilon {}", optimizer.beta1,
                                                 optimizer.beta2, optimizer.epsilon)
                                   : fmt::format("momentum {}", optimizer.momentum);
  return fmt::format("{} (rate {}, {}, decay {}, rescale {}{}{}{})",
                     wire::Optimizer::Rule_Name(to_wire(optimizer).rule()), optimizer.learning_rate,
                     moments, optimizer.weight_decay, optimizer.rescale,
                     optimizer.skips_overflow ? ", skipping overflow" : "",
                     optimizer.compensates_staleness ? ", compensating for staleness" : "",
                     optimizer.rounds_as_torch ? ", rounding as PyTorch does" : "");
}

std::string describe(const wire::Key& key) {
  if (key.has_table()) return describe_table_key(key);
  std::string text =
      fmt::format("'{}', {} ({})", key.name(), name_of(static_cast<DType>(key.type())),
                  fmt::join(key.shape(), ", "));
  if (!key.axis_order().empty()) {
    text += fmt::format(", axis order ({})", fmt::join(key.axis_order(), ", "));
  }
  if (key.unsaved()) text += ", not saved";
  if (key.has_optimizer()) text += ", " + describe(from_wire(key.optimizer()));
  return text;
}

std::string nonfinite_gradient_message(int worker, std::string_view key, std::uint64_t step) {
  return fmt::format(
      "worker {} pushed a NaN or an infinity for key '{}' in step {}, which was not applied.\n"
      "  If training diverged, lower the learning rate or lengthen the warm-up.",
      worker, key, step);
}

}  // namespace paceline
