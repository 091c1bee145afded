#pragma once

namespace paceline {

// What the trainer must do for a worker's steps to reach the others. Here that is nothing, since
// the model exchanges the gradients of every step.
class WeightSharing {
 public:
  virtual ~WeightSharing() = default;

  // Whether workers have weights of their own, which the servers lack.
  virtual bool keeps_own_weights() const { return false; }

  // Before the first step of a job that is resumed.
  virtual void restore() {}
  // Once a step's backward is queued.
  virtual void after_step() {}
  // Collective, just after a regroup. All workers then have the same weights as the servers.
  virtual void settle() {}
  // Collective, just before a checkpoint from which training may go on.
  virtual void save() {}
};

}  // namespace paceline
