#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include "common/base/random.h"
#include "common/tensor/dtype.h"
#include "common/tensor/tensor_layout.h"
#include "common/tensor/update_kernels.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

std::vector<float> random_values(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.normal());
  return values;
}

float widened(std::uint16_t bits, DType type) {
  float value = 0;
  widen(&bits, type, {&value, 1});
  return value;
}

std::uint16_t narrowed(float value, DType type) {
  std::uint16_t bits = 0;
  narrow({&value, 1}, type, &bits);
  return bits;
}

// The textbook formulas, in double precision.
double reference(const Optimizer& o, double w, const std::vector<double>& gradients) {
  double m = 0;
  double v = 0;
  double t = 0;
  for (const double g : gradients) {
    ++t;
    const double d = o.rule == UpdateRule::kAdamW ? g : g + o.weight_decay * w;
    if (o.rule == UpdateRule::kRunningAverage) {
      w = o.momentum * w + (1 - o.momentum) * g;
    } else if (o.rule == UpdateRule::kSgd || o.rule == UpdateRule::kNag) {
      // MXNet's form, with the rate inside the buffer. At a constant rate it is the same.
      m = o.momentum * m - o.learning_rate * d;
      w += o.rule == UpdateRule::kSgd ? m : o.momentum * m - o.learning_rate * d;
    } else {
      m = o.beta1 * m + (1 - o.beta1) * d;
      v = o.beta2 * v + (1 - o.beta2) * d * d;
      const double first = 1 - std::pow(o.beta1, t);
      const double second = 1 - std::pow(o.beta2, t);
      const double shrink = o.rule == UpdateRule::kAdamW ? 1 - o.learning_rate * o.weight_decay : 1;
      w = o.rule == UpdateRule::kAdam
              ? w - o.learning_rate * std::sqrt(second) / first * m / (std::sqrt(v) + o.epsilon)
              : w * shrink - o.learning_rate * (m / first) / (std::sqrt(v / second) + o.epsilon);
    }
  }
  return w;
}

constexpr std::size_t kCount = 211;
constexpr int kSteps = 5;

// Updates in pieces of at most `piece` elements.
std::vector<float> train(const Optimizer& optimizer, std::size_t piece) {
  std::vector<float> w = random_values(kCount, 0);
  std::vector<float> m(kCount);
  std::vector<float> v(kCount);
  std::vector<float> g(kCount);
  for (int step = 1; step <= kSteps; ++step) {
    const std::vector<float> part = random_values(kCount, step);
    for (std::size_t at = 0; at < kCount; at += piece) {
      const std::size_t count = std::min(piece, kCount - at);
      const std::vector<Term> terms{{&part[at], 0.3F}, {&part[at], 0.7F}};
      REQUIRE(weighted_sum(terms, {&g[at], count}));
      apply_update(prepare_update(optimizer, step), {&w[at], &g[at], &m[at], &v[at], count});
    }
  }
  return w;
}

Optimizer any_optimizer() {
  return {.rule = GENERATE(UpdateRule::kSgd, UpdateRule::kNag, UpdateRule::kAdam,
                           UpdateRule::kAdamW, UpdateRule::kTorchAdam, UpdateRule::kRunningAverage),
          .learning_rate = 0.1F,
          .momentum = GENERATE(0.0F, 0.9F),
          .weight_decay = 0.05F,
          .epsilon = 0.01F,
          .rounds_as_torch = GENERATE(false, true)};
}

TEST_CASE("every update rule follows its published formula") {
  const Optimizer optimizer = any_optimizer();
  const std::vector<float> weights = train(optimizer, kCount);
  for (std::size_t i = 0; i < kCount; i += 10) {
    std::vector<double> gradients;
    for (int step = 1; step <= kSteps; ++step) gradients.push_back(random_values(kCount, step)[i]);
    CHECK(weights[i] ==
          Approx(reference(optimizer, random_values(kCount, 0)[i], gradients)).margin(2e-5));
  }
}

TEST_CASE("updates give equal bits for any cut of the array and any instruction set") {
  const Optimizer optimizer = any_optimizer();
  const std::vector<float> whole = train(optimizer, kCount);
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const std::size_t piece : {1, 7, 64, 211}) CHECK(train(optimizer, piece) == whole);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("squares add up in their stated order on any instruction set and never overflow") {
  Random random(3);
  for (const std::size_t count : {std::size_t{1}, std::size_t{77}, kSquareBlock}) {
    std::vector<float> values(count);
    std::array<double, kPartialSquares> partials{};
    for (std::size_t i = 0; i < count; ++i) {
      values[i] = static_cast<float>(random.uniform(-3e38, 3e38));
      partials[i % kPartialSquares] += double{values[i]} * values[i];
    }
    for (const auto target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      CHECK(sum_of_squares(values) == add_partial_squares(partials));
    }
    hwy::SetSupportedTargetsForTest(0);
    CHECK(std::isfinite(sum_of_squares(values)));
  }
}

TEST_CASE("a sum notices a value that is not finite wherever it lies") {
  using Limits = std::numeric_limits<float>;
  const float poison = GENERATE(Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity());
  std::vector<float> total(37);
  for (std::size_t at = 0; at < total.size(); ++at) {
    std::vector<float> values = random_values(total.size(), at);
    CHECK(all_finite(values));
    values[at] = poison;
    const Term term{values.data()};
    CHECK_FALSE(all_finite(values));
    CHECK_FALSE(weighted_sum({&term, 1}, total));
  }
}

TEST_CASE("a streaming copy is exact at any alignment") {
  const std::vector<float> from = random_values(100, 1);
  for (std::size_t shift = 0; shift < 20; ++shift) {
    std::vector<float> to(121);
    copy_streaming(from, &to[shift]);
    std::vector<float> expected(121);
    std::copy(from.begin(), from.end(), &expected[shift]);
    CHECK(to == expected);
  }
}

TEST_CASE("16-bit values survive a round trip and ties round to even") {
  const DType type = GENERATE(DType::kFloat16, DType::kBFloat16);
  int wrong = 0;
  for (std::uint32_t pattern = 0; pattern < 0xffff; ++pattern) {
    const auto bits = static_cast<std::uint16_t>(pattern);
    const float value = widened(bits, type);
    const float next = widened(bits + 1, type);
    if (std::isnan(value)) {
      wrong += std::isnan(widened(narrowed(value, type), type)) ? 0 : 1;
      continue;
    }
    wrong += narrowed(value, type) == bits ? 0 : 1;
    if (!std::isfinite(next) || !std::isfinite(value)) continue;
    const float middle = value + (next - value) / 2;
    wrong += narrowed(middle, type) == bits + bits % 2 ? 0 : 1;
    wrong += narrowed(std::nextafter(middle, next), type) == bits + 1 ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(widened(0x3c00, DType::kFloat16) == 1);
  CHECK(widened(0x7bff, DType::kFloat16) == 65504);
  CHECK(widened(0x0001, DType::kFloat16) == 0x1p-24F);
  CHECK(narrowed(65520, DType::kFloat16) == 0x7c00);
  CHECK(widened(0xc0a0, DType::kBFloat16) == -5);
}

TEST_CASE("a layout reorders axes for the file and back") {
  const TensorLayout layout{{1, 2, 2, 3}, {0, 3, 1, 2}, {1, 12}};
  const std::vector<float> memory{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  std::vector<float> file(12);
  to_file_order(layout, memory, file);
  CHECK(file == std::vector<float>{0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11});
  std::vector<float> back(12);
  to_memory_order(layout, file, back);
  CHECK(back == memory);
  CHECK(shape_in_file({{1, 2, 2, 3}, {0, 3, 1, 2}, {}}) == Shape{1, 3, 2, 2});
  CHECK_THROWS_WITH(validate(TensorLayout{{2, 3}, {0, 0}, {}}), Says("not a permutation"));
  CHECK_THROWS_WITH(validate(TensorLayout{{2, 3}, {}, {7}}), Says("differ in size"));
  CHECK_THROWS_WITH(element_count({1ULL << 40, 1ULL << 40}), Says("too large"));
}

}  // namespace
}  // namespace paceline
