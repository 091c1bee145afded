#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/kvstore/kvstore.h"
#include "worker/train/config/loss_scale.h"
#include "worker/train/config/settings.h"
#include "worker/train/model/buckets.h"
#include "worker/train/model/device_slice.h"
#include "worker/train/model/launch_threads.h"
#include "worker/train/model/score.h"

namespace paceline {

// A pass's position in its step.
struct PassRole {
  std::uint64_t share = 0;  // the samples asked for in all of the step's passes
  bool first = true;
  bool last = true;
};

// A network on a worker's devices, tied to the store. Every pass is `upload`, then `forward` and
// `backward`, or `evaluate`, and then `finish`. The next pass may be queued before that finish, but
// the upload of the one after it may not.
//
// Before a model is destroyed, the store must be done with its memory: after `KVStore::wait_all`.
class Model {
 public:
  // The arguments outlive the model.
  Model(const Graph& graph, const Flags& flags, const Settings& settings,
        std::span<Device* const> devices, KVStore& store);

  // Collective. Creates the keys from worker 0's `flat`; other workers pass none.
  void initialize(std::span<const float> flat);

  // Replaces the weights with the store's, and waits for them.
  void pull();

  // Asks for the weights that an async step should start from now. Nothing may be under way. Each
  // layer of the next pass waits only for its own.
  void refresh(std::uint64_t step, double learning_rate);

  const Graph& graph() const { return *graph_; }

  // In float32, and no older than the last reply or pull. For when nothing is under way.
  std::vector<float> weights();

  // Where each device's layers read a parameter.
  Outputs weights_of(const Parameter& parameter) const;
  // Waits until the latest step has updated the parameter of that number, and is done with it.
  void await_update(std::size_t parameter);

  // Returns once `batch` may be reused. It may be empty.
  void upload(const BatchView& batch);

  // Each layer waits only for its own weights from the step before, and each bucket leaves as soon
  // as backward has passed it. A step of several passes sends its gradients in the last, as one
  // mean. All return when their work is queued, and `forward` once the step before has been
  // applied.
  void forward(const PassRole& role);
  void backward(std::uint64_t step, double learning_rate);
  void evaluate();

  // Before a wait: it does not count as one until the work queued so far is done.
  void note_work();
  // Those waits are entered in `accounts`, which outlive the model, in place of the store's.
  void note_work_in(Accounts& accounts) { accounts_ = &accounts; }

  void wait_for_exchange();

  // Whether the devices have a queue that must never run empty: the caller should then queue the
  // next forward before it finishes a pass. On the host's own cores that would gain nothing.
  bool runs_ahead() const { return runs_ahead_; }

  // Waits until the devices have done the oldest unfinished pass, but not for the exchange.
  Score finish();

  // Of the latest step.
  int step_samples() const { return step_samples_; }
  float loss_scale() const { return loss_scale_ ? loss_scale_->value() : 1; }

  // Under --clip-grad-norm: that of the latest step whose exchange is over, unless it overflowed.
  std::optional<double> gradient_norm() const { return gradient_norm_; }

  // With the overflows of every applied step taken in.
  const std::optional<LossScale>& loss_scale_state() const { return loss_scale_; }
  // Does nothing unless both this run and the one that saved it scale the loss.
  void restore(const std::optional<LossScale>& saved) {
    if (loss_scale_ && saved) loss_scale_ = saved;
  }

 private:
  // Bucket b is used by the layers from first_layer(b) up to first_layer(b + 1).
  std::size_t first_layer(std::size_t bucket) const;
  std::span<const Parameter> parameters_of(std::size_t bucket) const;
  void run_forward(bool training, int total);
  void await(const Ticket& ticket);
  void conclude_step();
  void exchange(std::size_t bucket, std::uint64_t step, double learning_rate);
  Optimizer optimizer_for(const Parameter& parameter, double learning_rate) const;
  PushOptions options_for(const Parameter& parameter, std::size_t bucket, std::uint64_t step,
                          double learning_rate) const;

  const Graph* graph_;
  const Settings* settings_;
  KVStore* store_;
  Accounts* accounts_ = &store_->accounts();
  std::vector<Bucket> buckets_;
  std::vector<Ticket> tickets_;  // by bucket
  std::vector<std::unique_ptr<DeviceSlice>> slices_;
  bool runs_ahead_;
  LaunchThreads threads_;
  std::optional<LossScale> loss_scale_;
  bool replies_with_weights_;
  std::optional<double> max_norm_;
  // With clipping or a loss scale: the last step, until its fate has been taken in.
  std::optional<WholeStep> whole_step_;
  Ticket commit_;
  std::optional<double> gradient_norm_;
  int uploaded_ = 0;
  std::deque<int> unfinished_;  // the samples of each pass
  PassRole role_;
  int step_samples_ = 0;  // in this step's passes so far
};

// Fails the job with `error`, and returns once the store has let go of a model's memory.
void abandon(KVStore& store, const std::exception& error);

}  // namespace paceline
