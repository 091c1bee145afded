#pragma once

#include <memory>
#include <optional>

namespace paceline {

struct CommitOptions {
  // The gradients are scaled by max_norm / (norm + 1e-6) if that is below 1, as in PyTorch.
  std::optional<double> max_norm;
  // One over a loss scale that the pushes' optimizers have not taken out. It comes before the norm.
  float unscale = 1;
  bool discards = false;  // the step is skipped, whatever its gradients
};

// Pushes that are applied together, with one factor, or not at all. They name it in their options,
// and KVStore::commit ends it. Copies stand for the same step, which belongs to one store.
class WholeStep {
 public:
  struct State;

  WholeStep();

  // Of all the step's gradients, after reduction and unscaling and before clipping. Keys under
  // kAssign and kRunningAverage have no part in it. It is not finite if the step overflowed. Throws
  // Error unless the ticket of its commit is done.
  double norm() const;

  const std::shared_ptr<State>& state() const { return state_; }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace paceline
