#include "common/table/row_optimizer.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

bool is_adagrad(RowRule rule) {
  return rule == RowRule::kAdagrad || rule == RowRule::kRowwiseAdagrad;
}

bool fits_a_float(double value) { return std::abs(value) <= std::numeric_limits<float>::max(); }

}  // namespace

StateShape state_shape(const RowOptimizer& optimizer, std::uint32_t width) {
  switch (optimizer.rule) {
    case RowRule::kAssign:
      break;
    case RowRule::kSgd:
    case RowRule::kNag:
      if (optimizer.momentum == 0) break;
      return {1, width};
    case RowRule::kAdagrad:
      return {1, width};
    case RowRule::kRowwiseAdagrad:
      return {1, 1};
    case RowRule::kSparseAdam:
      return {2, width};
  }
  return {};
}

float first_state(const RowOptimizer& optimizer) {
  return is_adagrad(optimizer.rule) ? static_cast<float>(optimizer.initial_accumulator) : 0;
}

bool share_state(const RowOptimizer& one, const RowOptimizer& other) {
  const auto family = [](RowRule rule) { return rule == RowRule::kNag ? RowRule::kSgd : rule; };
  return family(one.rule) == family(other.rule) && state_shape(one, 1) == state_shape(other, 1);
}

std::string find_flaw(const RowOptimizer& optimizer) {
  const RowOptimizer& o = optimizer;
  for (const auto& [name, value] : {std::pair{"momentum", o.momentum},
                                    {"weight decay", o.weight_decay},
                                    {"epsilon", o.epsilon},
                                    {"rate decay", o.rate_decay},
                                    {"the initial accumulator", o.initial_accumulator}}) {
    if (!fits_a_float(value) || value < 0) {
      return fmt::format("{} must be finite and not negative, not {}", name, value);
    }
  }
  for (const auto& [name, value] : {std::pair{"beta1", o.beta1}, {"beta2", o.beta2}}) {
    if (!(value >= 0 && value < 1)) {
      return fmt::format("{} must be at least 0 and below 1, not {}", name, value);
    }
  }
  for (const auto& [name, value] :
       {std::pair{"the learning rate", o.learning_rate}, {"rescale", o.rescale}}) {
    if (!fits_a_float(value)) return fmt::format("{} must be finite, not {}", name, value);
  }
  const bool divides = is_adagrad(o.rule) || o.rule == RowRule::kSparseAdam;
  if (divides && static_cast<float>(o.epsilon) == 0 && first_state(o) == 0) {
    return "epsilon must be positive, or a gradient of zero would be divided by zero";
  }
  return {};
}

void validate(const RowOptimizer& optimizer, const std::string& name) {
  const std::string flaw = find_flaw(optimizer);
  if (!flaw.empty()) fail<UsageError>("table '{}': {}", name, flaw);
}

}  // namespace paceline
