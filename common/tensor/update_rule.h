#pragma once

// The arithmetic of each update rule for one element, shared by servers and devices.

#include <cmath>
#include <cstdint>

#include "common/tensor/optimizer.h"

#ifdef __CUDACC__
#define PACELINE_HOST_DEVICE __host__ __device__
#else
#define PACELINE_HOST_DEVICE
#endif

namespace paceline {

// An optimizer made ready for one update.
struct UpdateStep {
  Optimizer optimizer;
  std::uint64_t number = 0;  // counts this key's updates since its state was zero, from 1
  float adam_rate = 0;       // the learning rate with both bias corrections
  float adam_epsilon = 0;    // epsilon on the scale of the uncorrected second moment
};

inline UpdateStep prepare_update(const Optimizer& optimizer, std::uint64_t number) {
  UpdateStep step{optimizer, number};
  if (!is_adam(optimizer.rule)) return step;
  const auto t = static_cast<double>(number);
  const double first = 1 - std::pow(double{optimizer.beta1}, t);
  const double second = std::sqrt(1 - std::pow(double{optimizer.beta2}, t));
  step.adam_rate = static_cast<float>(optimizer.learning_rate * second / first);
  step.adam_epsilon = optimizer.epsilon;
  if (optimizer.rule != UpdateRule::kAdam) step.adam_epsilon *= static_cast<float>(second);
  return step;
}

// How many arrays of state, each as long as the weights and zero at first, the optimizer keeps.
constexpr int state_arrays(const Optimizer& optimizer) {
  switch (optimizer.rule) {
    case UpdateRule::kSgd:
    case UpdateRule::kNag:
      return optimizer.momentum != 0 ? 1 : 0;
    case UpdateRule::kAdam:
    case UpdateRule::kAdamW:
    case UpdateRule::kTorchAdam:
    case UpdateRule::kOuterStep:
      return 2;
    case UpdateRule::kAssign:
    case UpdateRule::kRunningAverage:
      break;
  }
  return 0;
}

// Each rule returns the new weight.

PACELINE_HOST_DEVICE inline float plain_sgd_rule(const Optimizer& o, float w, float g) {
  return w - o.learning_rate * (g + o.weight_decay * w);
}

PACELINE_HOST_DEVICE inline float sgd_rule(const Optimizer& o, float w, float g, float& m) {
  m = o.momentum * m + (g + o.weight_decay * w);
  return w - o.learning_rate * m;
}

PACELINE_HOST_DEVICE inline float nag_rule(const Optimizer& o, float w, float g, float& m) {
  const float d = g + o.weight_decay * w;
  m = o.momentum * m + d;
  return w - o.learning_rate * (d + o.momentum * m);
}

// Advances Adam's moments by `d`, and returns the amount to subtract from the weight.
PACELINE_HOST_DEVICE inline float adam_move(const UpdateStep& s, float d, float& m, float& v) {
  const Optimizer& o = s.optimizer;
  m = o.beta1 * m + (1 - o.beta1) * d;
  v = o.beta2 * v + (1 - o.beta2) * d * d;
  return s.adam_rate * m / (std::sqrt(v) + s.adam_epsilon);
}

PACELINE_HOST_DEVICE inline float adam_rule(const UpdateStep& s, float w, float g, float& m,
                                            float& v) {
  return w - adam_move(s, g + s.optimizer.weight_decay * w, m, v);
}

PACELINE_HOST_DEVICE inline float adamw_rule(const UpdateStep& s, float w, float g, float& m,
                                             float& v) {
  return w * (1 - s.optimizer.learning_rate * s.optimizer.weight_decay) - adam_move(s, g, m, v);
}

PACELINE_HOST_DEVICE inline float running_average_rule(const Optimizer& o, float w, float g) {
  return o.momentum * w + (1 - o.momentum) * g;
}

// The arrays of one update, all `count` long. State that the rule does not keep may be null.
struct UpdateArrays {
  float* weights = nullptr;
  const float* gradient = nullptr;  // already rescaled
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  std::uint64_t count = 0;
};

}  // namespace paceline
