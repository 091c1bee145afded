#include "common/table/row_kernels.h"

#include <algorithm>
#include <array>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/table/row_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

// The compiler vectorises these loops once for each of Highway's targets, and fuses nothing of its
// own accord. They round where PyTorch's sparse updates do on a CPU with fused multiply-add.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {

using Floats = float* HWY_RESTRICT;
using ConstFloats = const float* HWY_RESTRICT;

HWY_INLINE float decayed(const RowStep& s, float w, float g) {
  return std::fma(s.weight_decay, w, s.rescale * g);
}

HWY_INLINE void assign_row(const RowStep& s, Floats w, ConstFloats g, std::size_t n) {
  for (std::size_t i = 0; i < n; ++i) w[i] = s.rescale * g[i];
}

HWY_INLINE void plain_sgd_row(const RowStep& s, Floats w, ConstFloats g, std::size_t n) {
  for (std::size_t i = 0; i < n; ++i) w[i] = std::fma(-s.rate, decayed(s, w[i], g[i]), w[i]);
}

template <bool kNesterov>
HWY_INLINE void momentum_row(const RowStep& s, Floats w, Floats m, ConstFloats g, std::size_t n) {
  for (std::size_t i = 0; i < n; ++i) {
    const float d = decayed(s, w[i], g[i]);
    m[i] = s.momentum * m[i] + d;
    w[i] = std::fma(-s.rate, kNesterov ? std::fma(s.momentum, m[i], d) : m[i], w[i]);
  }
}

HWY_INLINE void adagrad_row(const RowStep& s, Floats w, Floats sums, ConstFloats g, std::size_t n) {
  for (std::size_t i = 0; i < n; ++i) {
    const float d = decayed(s, w[i], g[i]);
    sums[i] += d * d;
    w[i] = std::fma(-s.rate, d / (std::sqrt(sums[i]) + s.epsilon), w[i]);
  }
}

HWY_INLINE void rowwise_adagrad_row(const RowStep& s, Floats w, float& sum, ConstFloats g,
                                    std::size_t n) {
  // Element i goes to partial sum i % 8, however wide the vectors are.
  constexpr std::size_t kParts = 8;
  std::array<float, kParts> parts{};
  const auto add_squares = [&](std::size_t first, std::size_t count) {
#pragma GCC unroll 1
    for (std::size_t i = 0; i < count; ++i) {
      const float d = decayed(s, w[first + i], g[first + i]);
      parts[i] += d * d;
    }
  };
  const std::size_t whole = n - n % kParts;
  for (std::size_t first = 0; first < whole; first += kParts) add_squares(first, kParts);
  add_squares(whole, n - whole);
  const float squares = ((parts[0] + parts[4]) + (parts[2] + parts[6])) +
                        ((parts[1] + parts[5]) + (parts[3] + parts[7]));
  sum += squares / static_cast<float>(n);
  const float factor = -s.rate / (std::sqrt(sum) + s.epsilon);
  for (std::size_t i = 0; i < n; ++i) w[i] = std::fma(factor, decayed(s, w[i], g[i]), w[i]);
}

HWY_INLINE void sparse_adam_row(const RowStep& s, Floats w, Floats m, Floats v, ConstFloats g,
                                std::size_t n) {
  for (std::size_t i = 0; i < n; ++i) {
    const float d = decayed(s, w[i], g[i]);
    m[i] += (d - m[i]) * s.first_gain;
    v[i] += (d * d - v[i]) * s.second_gain;
    w[i] -= s.rate * (m[i] / (std::sqrt(v[i]) + s.epsilon));
  }
}

void update_each_row(const RowStep& shared_step, std::span<float* const> rows,
                     const float* gradients, std::size_t n) {
  const RowStep s = shared_step;  // a copy cannot alias the rows
  for (std::size_t row = 0; row < rows.size(); ++row) {
    float* w = rows[row];
    if (w == nullptr) continue;
    const float* g = gradients + row * n;
    switch (s.rule) {
      case RowRule::kAssign:
        assign_row(s, w, g, n);
        break;
      case RowRule::kSgd:
      case RowRule::kNag:
        if (!s.has_momentum) {
          plain_sgd_row(s, w, g, n);
        } else if (s.rule == RowRule::kNag) {
          momentum_row<true>(s, w, w + n, g, n);
        } else {
          momentum_row<false>(s, w, w + n, g, n);
        }
        break;
      case RowRule::kAdagrad:
        adagrad_row(s, w, w + n, g, n);
        break;
      case RowRule::kRowwiseAdagrad:
        rowwise_adagrad_row(s, w, w[n], g, n);
        break;
      case RowRule::kSparseAdam:
        sparse_adam_row(s, w, w + n, w + 2 * n, g, n);
    }
  }
}

void add_each_row(ConstFloats rows, float weight, std::span<const std::int64_t> positions,
                  std::size_t n, Floats sums) {
  constexpr std::size_t kAhead = 8;
  for (std::size_t row = 0; row < positions.size(); ++row) {
    if (row + kAhead < positions.size()) {
      const float* later = sums + positions[row + kAhead] * n;
      __builtin_prefetch(later);
      __builtin_prefetch(later + n - 1);
    }
    float* sum = sums + positions[row] * n;
    for (std::size_t i = 0; i < n; ++i) sum[i] += weight * rows[row * n + i];
  }
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(update_each_row);
HWY_EXPORT(add_each_row);

RowStep prepare_row_step(const RowOptimizer& optimizer, std::uint64_t number) {
  const RowOptimizer& o = optimizer;
  const auto t = static_cast<double>(number);
  double rate = o.learning_rate;
  if (o.rule == RowRule::kAdagrad || o.rule == RowRule::kRowwiseAdagrad) {
    rate /= 1 + (t - 1) * o.rate_decay;
  } else if (o.rule == RowRule::kSparseAdam) {
    rate = rate * std::sqrt(1 - std::pow(o.beta2, t)) / (1 - std::pow(o.beta1, t));
  }
  return {.rule = o.rule,
          .has_momentum = o.momentum != 0,
          .rate = static_cast<float>(rate),
          .rescale = static_cast<float>(o.rescale),
          .weight_decay = static_cast<float>(o.weight_decay),
          .momentum = static_cast<float>(o.momentum),
          .first_gain = static_cast<float>(1 - o.beta1),
          .second_gain = static_cast<float>(1 - o.beta2),
          .epsilon = static_cast<float>(o.epsilon)};
}

void update_rows(const RowStep& step, std::span<float* const> rows,
                 std::span<const float> gradients, std::size_t width) {
  HWY_DYNAMIC_DISPATCH(update_each_row)(step, rows, gradients.data(), width);
}

void add_rows(std::span<const float> rows, float weight, std::span<const std::int64_t> positions,
              std::size_t width, std::span<float> sums) {
  HWY_DYNAMIC_DISPATCH(add_each_row)(rows.data(), weight, positions, width, sums.data());
}

}  // namespace paceline
#endif
