#pragma once

// Update rules for one element that round at the same points as PyTorch's optimizers on a CPU with
// fused multiply-add. They give the same bits, except where PyTorch's square root is not correctly
// rounded, or Adam's rate, betas or decay have more digits than a float carries. The compiler must
// fuse nothing of its own accord.

#include <cmath>
#include <cstdint>

#include "common/tensor/optimizer.h"

namespace paceline {

// The scalars of one Adam update. PyTorch works them out as doubles, and then rounds each once.
struct TorchAdamStep {
  float coupled_decay = 0;  // weight decay that is added to the gradient
  float shrink = 1;         // the factor on the weight, for AdamW
  float first_gain = 0;     // 1 - beta1
  float beta2 = 0;
  float second_gain = 0;  // 1 - beta2
  float second_correction = 1;
  float epsilon = 0;
  float rate = 0;
};

// `number` counts this key's updates since its state was zero, from 1.
TorchAdamStep prepare_torch_adam(const Optimizer& optimizer, std::uint64_t number);

// Each rule returns the new weight.

inline float torch_plain_sgd_rule(const Optimizer& o, float w, float g) {
  return std::fma(-o.learning_rate, std::fma(o.weight_decay, w, g), w);
}

inline float torch_sgd_rule(const Optimizer& o, float w, float g, float& m) {
  m = o.momentum * m + std::fma(o.weight_decay, w, g);
  return std::fma(-o.learning_rate, m, w);
}

inline float torch_nag_rule(const Optimizer& o, float w, float g, float& m) {
  const float d = std::fma(o.weight_decay, w, g);
  m = o.momentum * m + d;
  return std::fma(-o.learning_rate, std::fma(o.momentum, m, d), w);
}

inline float torch_adam_rule(const TorchAdamStep& s, float w, float g, float& m, float& v) {
  const float d = std::fma(s.coupled_decay, w, g);
  // The new moment lies between m and d, and is reached from the nearer one.
  const bool near_m = s.first_gain < 0.5F;
  m = std::fma(near_m ? s.first_gain : s.first_gain - 1, d - m, near_m ? m : d);
  v = std::fma(s.second_gain * d, d, s.beta2 * v);
  return s.shrink * w - s.rate * m / (std::sqrt(v) / s.second_correction + s.epsilon);
}

}  // namespace paceline
