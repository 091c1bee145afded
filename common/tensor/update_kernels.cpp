#include "common/tensor/update_kernels.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "common/tensor/torch_rounding.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/update_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

// This file is compiled without fused multiply-add contraction, so that vector bodies, scalar
// tails and all instruction sets round alike.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

bool sum_terms(std::span<const Term> terms, std::span<float> total) {
  const hn::ScalableTag<float> tag;
  const std::size_t lanes = hn::Lanes(tag);
  // x - x is zero for a finite x and NaN otherwise, and NaN survives addition.
  auto poison = hn::Zero(tag);
  std::size_t i = 0;
  for (; i + lanes <= total.size(); i += lanes) {
    auto sum = hn::Mul(hn::Set(tag, terms[0].factor), hn::LoadU(tag, terms[0].values + i));
    for (const Term& term : terms.subspan(1)) {
      sum = hn::Add(sum, hn::Mul(hn::Set(tag, term.factor), hn::LoadU(tag, term.values + i)));
    }
    poison = hn::Add(poison, hn::Sub(sum, sum));
    hn::StoreU(sum, tag, total.data() + i);
  }
  bool finite = hn::AllTrue(tag, hn::Eq(poison, hn::Zero(tag)));
  for (; i < total.size(); ++i) {
    float sum = terms[0].factor * terms[0].values[i];
    for (const Term& term : terms.subspan(1)) sum += term.factor * term.values[i];
    finite = finite && std::isfinite(sum);
    total[i] = sum;
  }
  return finite;
}

bool check_finite(std::span<const float> values) {
  int bad = 0;
  for (const float value : values) bad |= static_cast<int>(!std::isfinite(value));
  return bad == 0;
}

void square_block(std::span<const float> block, std::span<double, kPartialSquares> partials) {
  std::array<double, kPartialSquares> sums{};
  const auto add_row = [&](const float* row, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) sums[i] += double{row[i]} * row[i];
  };
  const std::size_t whole = block.size() - block.size() % kPartialSquares;
  for (std::size_t i = 0; i < whole; i += kPartialSquares) add_row(&block[i], kPartialSquares);
  add_row(block.data() + whole, block.size() - whole);
  std::ranges::copy(sums, partials.begin());
}

// The compiler vectorises these loops over the shared element rules, once for each target.
void update_arrays(const UpdateStep& shared_step, const UpdateArrays& arrays) {
  const UpdateStep step = shared_step;  // a copy cannot alias the arrays
  const Optimizer& o = step.optimizer;
  float* HWY_RESTRICT w = arrays.weights;
  const float* HWY_RESTRICT g = arrays.gradient;
  float* HWY_RESTRICT m = arrays.first_moment;
  float* HWY_RESTRICT v = arrays.second_moment;
  const std::size_t n = arrays.count;
  switch (o.rule) {
    case UpdateRule::kAssign:
      std::copy_n(g, n, w);
      break;
    case UpdateRule::kOuterStep:  // no push can ask for it
      break;
    case UpdateRule::kRunningAverage:
      for (std::size_t i = 0; i < n; ++i) w[i] = running_average_rule(o, w[i], g[i]);
      break;
    case UpdateRule::kAdam:
    case UpdateRule::kTorchAdam:
      for (std::size_t i = 0; i < n; ++i) w[i] = adam_rule(step, w[i], g[i], m[i], v[i]);
      break;
    case UpdateRule::kAdamW:
      for (std::size_t i = 0; i < n; ++i) w[i] = adamw_rule(step, w[i], g[i], m[i], v[i]);
      break;
    case UpdateRule::kSgd:
    case UpdateRule::kNag:
      if (o.momentum == 0) {
        for (std::size_t i = 0; i < n; ++i) w[i] = plain_sgd_rule(o, w[i], g[i]);
      } else if (o.rule == UpdateRule::kNag) {
        for (std::size_t i = 0; i < n; ++i) w[i] = nag_rule(o, w[i], g[i], m[i]);
      } else {
        for (std::size_t i = 0; i < n; ++i) w[i] = sgd_rule(o, w[i], g[i], m[i]);
      }
  }
}

void update_arrays_as_torch(const UpdateStep& step, const UpdateArrays& arrays) {
  const Optimizer o = step.optimizer;
  float* HWY_RESTRICT w = arrays.weights;
  const float* HWY_RESTRICT g = arrays.gradient;
  float* HWY_RESTRICT m = arrays.first_moment;
  float* HWY_RESTRICT v = arrays.second_moment;
  const std::size_t n = arrays.count;
  if (o.rule == UpdateRule::kAdamW || o.rule == UpdateRule::kTorchAdam) {
    const TorchAdamStep adam = prepare_torch_adam(o, step.number);
    for (std::size_t i = 0; i < n; ++i) w[i] = torch_adam_rule(adam, w[i], g[i], m[i], v[i]);
  } else if (o.rule != UpdateRule::kSgd && o.rule != UpdateRule::kNag) {
    update_arrays(step, arrays);
  } else if (o.momentum == 0) {
    for (std::size_t i = 0; i < n; ++i) w[i] = torch_plain_sgd_rule(o, w[i], g[i]);
  } else if (o.rule == UpdateRule::kNag) {
    for (std::size_t i = 0; i < n; ++i) w[i] = torch_nag_rule(o, w[i], g[i], m[i]);
  } else {
    for (std::size_t i = 0; i < n; ++i) w[i] = torch_sgd_rule(o, w[i], g[i], m[i]);
  }
}

void extrapolate_arrays(const UpdateArrays& arrays, float rate, float epsilon, bool adam,
                        float* HWY_RESTRICT out) {
  const float* HWY_RESTRICT w = arrays.weights;
  const float* HWY_RESTRICT m = arrays.first_moment;
  const float* HWY_RESTRICT v = arrays.second_moment;
  const std::size_t n = arrays.count;
  if (adam) {
    for (std::size_t i = 0; i < n; ++i) out[i] = w[i] - rate * m[i] / (std::sqrt(v[i]) + epsilon);
  } else {
    for (std::size_t i = 0; i < n; ++i) out[i] = w[i] - rate * m[i];
  }
}

void stream_values(std::span<const float> from, float* to) {
  const hn::ScalableTag<float> tag;
  const std::size_t lanes = hn::Lanes(tag);
  std::size_t i = 0;
  for (; i < from.size() && reinterpret_cast<std::uintptr_t>(to + i) % (lanes * 4) != 0; ++i) {
    to[i] = from[i];
  }
  for (; i + lanes <= from.size(); i += lanes) hn::Stream(hn::LoadU(tag, &from[i]), tag, to + i);
  for (; i < from.size(); ++i) to[i] = from[i];
  hwy::FlushStream();
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(sum_terms);
HWY_EXPORT(check_finite);
HWY_EXPORT(square_block);
HWY_EXPORT(update_arrays);
HWY_EXPORT(update_arrays_as_torch);
HWY_EXPORT(extrapolate_arrays);
HWY_EXPORT(stream_values);

bool weighted_sum(std::span<const Term> terms, std::span<float> total) {
  return HWY_DYNAMIC_DISPATCH(sum_terms)(terms, total);
}

bool all_finite(std::span<const float> values) {
  return HWY_DYNAMIC_DISPATCH(check_finite)(values);
}

void partial_squares(std::span<const float> block, std::span<double, kPartialSquares> partials) {
  HWY_DYNAMIC_DISPATCH(square_block)(block, partials);
}

double sum_of_squares(std::span<const float> block) {
  std::array<double, kPartialSquares> partials{};
  partial_squares(block, partials);
  return add_partial_squares(partials);
}

void apply_update(const UpdateStep& step, const UpdateArrays& arrays) {
  if (step.optimizer.rounds_as_torch) {
    HWY_DYNAMIC_DISPATCH(update_arrays_as_torch)(step, arrays);
  } else {
    HWY_DYNAMIC_DISPATCH(update_arrays)(step, arrays);
  }
}

void extrapolate_weights(const UpdateStep& step, const UpdateArrays& arrays, double updates,
                         std::span<float> weights) {
  const Optimizer& o = step.optimizer;
  const bool adam = is_adam(o.rule);
  const double kept = adam ? o.beta1 : o.momentum;
  double rate = adam ? step.adam_rate : o.learning_rate;
  if (o.rule == UpdateRule::kNag) rate *= kept;
  // kept + kept^2 + ... + kept^updates
  rate *= kept < 1 ? kept * (1 - std::pow(kept, updates)) / (1 - kept) : updates;
  HWY_DYNAMIC_DISPATCH(extrapolate_arrays)
  (arrays, static_cast<float>(rate), step.adam_epsilon, adam, weights.data());
}

void copy_streaming(std::span<const float> from, float* to) {
  HWY_DYNAMIC_DISPATCH(stream_values)(from, to);
}

}  // namespace paceline
#endif
