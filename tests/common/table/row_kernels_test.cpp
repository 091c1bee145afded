#include "common/table/row_kernels.h"

#include <hwy/targets.h>

#include <cmath>
#include <limits>
#include <vector>

#include "common/base/random.h"
#include "common/protocol/table_conversion.h"
#include "common/table/memory_limit.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

// The formulas of row_optimizer.h, in double. `row` has the values and then the state.
void update_by_formula(const RowOptimizer& o, int t, const std::vector<float>& gradient,
                       std::vector<double>& row) {
  const std::size_t n = gradient.size();
  std::vector<double> d(n);
  for (std::size_t i = 0; i < n; ++i) d[i] = o.rescale * gradient[i] + o.weight_decay * row[i];
  if (o.rule == RowRule::kRowwiseAdagrad) {
    for (const double each : d) row[n] += each * each / static_cast<double>(n);
  }
  const double decayed_rate = o.learning_rate / (1 + (t - 1) * o.rate_decay);
  for (std::size_t i = 0; i < n; ++i) {
    double& w = row[i];
    if (o.rule == RowRule::kAssign) {
      w = o.rescale * gradient[i];
    } else if (o.rule == RowRule::kRowwiseAdagrad) {
      w -= decayed_rate * d[i] / (std::sqrt(row[n]) + o.epsilon);
    } else if (o.rule == RowRule::kAdagrad) {
      w -= decayed_rate * d[i] / (std::sqrt(row[n + i] += d[i] * d[i]) + o.epsilon);
    } else if (o.rule == RowRule::kSparseAdam) {
      const double m = row[n + i] = o.beta1 * row[n + i] + (1 - o.beta1) * d[i];
      const double v = row[2 * n + i] = o.beta2 * row[2 * n + i] + (1 - o.beta2) * d[i] * d[i];
      w -= o.learning_rate * std::sqrt(1 - std::pow(o.beta2, t)) / (1 - std::pow(o.beta1, t)) * m /
           (std::sqrt(v) + o.epsilon);
    } else if (o.momentum == 0) {
      w -= o.learning_rate * d[i];
    } else {
      const double m = row[n + i] = o.momentum * row[n + i] + d[i];
      w -= o.learning_rate * (o.rule == RowRule::kNag ? d[i] + o.momentum * m : m);
    }
  }
}

TEST_CASE("each row rule follows its formula, with the same bits on every instruction set") {
  const RowOptimizer optimizer{
      .rule = GENERATE(RowRule::kAssign, RowRule::kSgd, RowRule::kNag, RowRule::kAdagrad,
                       RowRule::kRowwiseAdagrad, RowRule::kSparseAdam),
      .learning_rate = 0.01,
      .momentum = GENERATE(0.0, 0.5),
      .weight_decay = 0.1,
      .epsilon = 1e-3,
      .rate_decay = 0.05,
      .initial_accumulator = 0.25,
      .rescale = 0.75};
  for (const std::uint32_t width : {1, 7, 16, 45}) {
    std::vector<float> start(width, 0.25F);
    start.resize(width + state_shape(optimizer, width).values(), first_state(optimizer));
    std::vector<std::vector<float>> gradients(100, std::vector<float>(width));
    std::vector<double> expected(start.begin(), start.end());
    Random random(width);
    for (int t = 1; std::vector<float> & gradient : gradients) {
      for (float& value : gradient) value = static_cast<float>(random.uniform(-1, 1));
      update_by_formula(optimizer, t++, gradient, expected);
    }
    const auto train = [&] {
      std::vector<float> row = start;
      for (int t = 1; const std::vector<float>& gradient : gradients) {
        std::vector<float> after_a_skipped_row(width, 9);
        after_a_skipped_row.insert(after_a_skipped_row.end(), gradient.begin(), gradient.end());
        update_rows(prepare_row_step(optimizer, t++), std::vector<float*>{nullptr, row.data()},
                    after_a_skipped_row, width);
      }
      return row;
    };
    const std::vector<float> row = train();
    for (std::size_t i = 0; i < row.size(); ++i) {
      CHECK(row[i] == Approx(expected[i]).margin(1e-6).epsilon(1e-6));
    }
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      CHECK(train() == row);
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST_CASE("a table's settings survive their messages") {
  const RowOptimizer optimizer{RowRule::kSparseAdam, 1, 2, 3, 0.4, 0.5, 6, 7, 8, -9};
  CHECK(from_wire(to_wire(optimizer)) == optimizer);
  const FirstRows first{FirstRows::Kind::kUniform, 3, ~std::uint64_t{0}};
  CHECK(from_wire(to_wire(first)) == first);
  for (const TableSpec& spec : {TableSpec{10, 4}, TableSpec{std::nullopt, 4, 3, 1 << 30}}) {
    CHECK(from_wire(to_wire(spec)) == spec);
  }
}

TEST_CASE("a table's senseless settings are refused, with its name and the cause") {
  const auto refuses = [](const auto& settings, const std::string& cause) {
    CHECK_THROWS_WITH(validate(settings, "users"), Says("table 'users'") && Says(cause));
    CHECK_THROWS_WITH(from_wire(to_wire(settings)), Says(cause));
  };
  const double nan = std::numeric_limits<double>::quiet_NaN();
  refuses(TableSpec{.width = 0}, "width");
  refuses(TableSpec{.width = kMostTableWidth + 1}, "width");
  refuses(TableSpec{.width = 4, .admit_after = 0}, "admit_after");
  refuses(TableSpec{.rows = 5, .width = 4, .admit_after = 2}, "admit_after is for a table that");
  refuses(TableSpec{.rows = 5, .width = 4, .memory_limit = 1 << 30}, "memory_limit is for a");
  refuses(TableSpec{.width = 16, .memory_limit = least_memory_limit(16) - 1}, "at least 573440");
  refuses(RowOptimizer{.learning_rate = nan}, "learning rate");
  refuses(RowOptimizer{.learning_rate = 1e39}, "learning rate");
  refuses(RowOptimizer{.weight_decay = -1}, "weight decay");
  refuses(RowOptimizer{.beta2 = 1}, "beta2");
  refuses(RowOptimizer{.rescale = nan}, "rescale");
  refuses(RowOptimizer{.rule = RowRule::kAdagrad, .epsilon = 1e-60}, "epsilon");
  CHECK_THROWS_WITH(validate(TableSpec{.rows = 0, .width = 4}, "users"), Says("one row"));
  CHECK_THROWS_WITH(from_wire(to_wire(FirstRows{.scale = -1})), Says("scale"));
  CHECK_NOTHROW(validate(TableSpec{.width = 16, .memory_limit = least_memory_limit(16)}, "users"));
  CHECK_NOTHROW(validate(RowOptimizer{.learning_rate = -1}, "users"));
  CHECK_NOTHROW(validate({.rule = RowRule::kAdagrad, .epsilon = 0, .initial_accumulator = 1}, ""));
}

}  // namespace
}  // namespace paceline
