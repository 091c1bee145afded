#pragma once

#include <cstdint>

namespace paceline {

// What a store does with g, the pushed values after reduction and rescaling. With d = g + wd * w:
enum class UpdateRule : std::uint8_t {
  kAssign,          // w = g
  kSgd,             // m = momentum * m + d;  w -= lr * m
  kNag,             // m = momentum * m + d;  w -= lr * (d + momentum * m)
  kAdam,            // MXNet's: moments of d; epsilon is added before the bias correction
  kAdamW,           // PyTorch's: moments of g; w shrinks by lr * wd
  kRunningAverage,  // w = momentum * w + (1 - momentum) * g
  kTorchAdam,       // PyTorch's: moments of d; epsilon is added after the bias correction
  kOuterStep,       // of local steps, and not for pushes; see outer_step.h
};

constexpr bool is_adam(UpdateRule rule) {
  return rule == UpdateRule::kAdam || rule == UpdateRule::kAdamW || rule == UpdateRule::kTorchAdam;
}

// The other rules take values, which are never clipped or damped.
constexpr bool takes_gradient(UpdateRule rule) {
  return rule != UpdateRule::kAssign && rule != UpdateRule::kRunningAverage;
}

// What a store holds for each element of a key. State that the rule has not used is zero.
enum class KeyArray : std::uint8_t {
  kValues,
  kFirstMoment,   // m, which is also SGD's momentum
  kSecondMoment,  // v
  kUpdates,       // t, the number of updates that made the state. A chunk's elements share one.
};

// An update rule and its hyperparameters.
struct Optimizer {
  UpdateRule rule = UpdateRule::kSgd;
  float learning_rate = 0.01F;
  float momentum = 0;
  float weight_decay = 0;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float rescale = 1;  // MXNet's rescale_grad
  // For loss scaling. A gradient that is not finite skips its whole step, and the step's tickets
  // say so, where it would otherwise fail the job. See WholeStep.
  bool skips_overflow = false;
  // For async mode, and without effect elsewhere. Servers spread momentum over the updates that a
  // gradient is late by, damp gradients that are later than most, and answer a pushpull with the
  // weights expected when this worker's next gradient arrives. A plain pull gets the true ones.
  bool compensates_staleness = false;
  // For SGD, NAG, AdamW and PyTorch's Adam. Servers and CPU devices round at the points where
  // PyTorch does on a CPU; GPUs round as they otherwise would. See also keeps_state.
  bool rounds_as_torch = false;

  bool operator==(const Optimizer&) const = default;
};

// Whether the state that `last` has left lasts into an update by `next`. In PyTorch, Nesterov's
// form and decoupled decay are options of one optimizer, and changing them costs no state.
constexpr bool keeps_state(UpdateRule last, const Optimizer& next) {
  const auto without_options = [](UpdateRule rule) {
    if (rule == UpdateRule::kNag) return UpdateRule::kSgd;
    return rule == UpdateRule::kAdamW ? UpdateRule::kTorchAdam : rule;
  };
  return last == next.rule ||
         (next.rounds_as_torch && without_options(last) == without_options(next.rule));
}

}  // namespace paceline
