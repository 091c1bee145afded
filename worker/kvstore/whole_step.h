#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

namespace paceline {

struct CommitOptions {
  // The gradients are scaled by max_norm / (norm + 1e-6) if that is below 1, as in PyTorch.
  std::optional<double> max_norm;
  // One over a loss scale that the pushes' optimizers have not taken out. It comes before the norm.
  float unscale = 1;
  bool discards = false;  // the step is skipped, whatever its gradients
  // Of further gradients of the step that are in none of its keys, such as a table's. It counts in
  // the norm as a key's would, and the caller applies them.
  double other_norm = 0;
};

// Pushes that are applied together, with one factor, or not at all. They name it in their options,
// and KVStore::commit ends it. Copies stand for the same step, which belongs to one store.
//
// Buckets that skip overflow and name no step are in the store's own. That one is committed as soon
// as the program waits for any of it or asks whether it is done, changes one of its keys again, or
// calls wait_all or barrier.
class WholeStep {
 public:
  // For the store.
  struct State {
    std::function<void()> commit;  // only the store's own step has this
    std::atomic<const void*> store = nullptr;
    std::atomic<bool> committed = false;  // or the job has failed
    std::atomic<bool> decided = false;
    double norm = 0;  // once decided
  };

  // Of all the step's gradients, after reduction and unscaling and before clipping. Keys under
  // kAssign and kRunningAverage have no part in it. It is not finite if the step overflowed. Throws
  // Error unless the ticket of its commit is done.
  double norm() const;

  bool committed() const { return state_->committed; }

  // Commits the store's own step. Throws Error if the caller `waits` for another that is still
  // open.
  void demand(bool waits) const;

  State& state() const { return *state_; }
  bool operator==(const WholeStep&) const = default;

 private:
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace paceline
