#pragma once

#include <array>
#include <deque>
#include <future>
#include <memory>
#include <span>
#include <string>

#include "common/base/mapping.h"
#include "worker/data/loader/batch_view.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/kvstore.h"
#include "worker/nn/replica.h"

namespace paceline {

// One device's share of a worker: a replica with its weights, gradients, inputs and streams.
class DeviceSlice {
 public:
  // The arrays of `options` are filled in here. Where the device can use them, weights and
  // gradients lie in `store`'s memory, as the two flags say, and are then exchanged without a copy.
  struct Sharing {
    bool weights = false;
    bool gradients = false;
  };
  DeviceSlice(Device& device, const Graph& graph, ReplicaOptions options, KVStore& store,
              Sharing sharing);

  // Whether convolutions and dense layers read their weights in 16 bits. The store then delivers
  // them in that type, and only it has them in float32.
  bool rounds_weights() const { return rounded_weights_ != nullptr; }

  // The float32 array, which holds every parameter only at the start if weights are rounded. The
  // first two block.
  void set_weights(std::span<const float> flat);
  void get_weights(std::span<float> flat);
  TensorView initial_weights(const Parameter& parameter) const;

  // Queues a copy of the next pass's samples, beside the pass that may be running.
  void upload(const BatchView& samples);
  void await_upload() { uploads_->synchronize(); }

  // These only enqueue, and do nothing for a pass without samples. `total` counts the worker's, in
  // the whole step.
  void begin(bool training, int total);
  void forward(std::size_t first_layer, std::size_t end_layer);
  void scale_loss(float factor);  // for the backward that follows
  void backward(std::size_t first_layer, std::size_t end_layer);

  // For a step of several passes. After each but the last, `set_aside` adds its gradients to a sum
  // that takes device memory from the first use on. In the last, `merge` makes a parameter's
  // gradient `factor` times the sum of all. Both only enqueue.
  void begin_step() { has_aside_ = false; }
  void set_aside(std::span<const Parameter> parameters);
  void merge(const Parameter& parameter, float factor);
  bool has_gradients() const { return live() > 0 || has_aside_; }

  // Holds later layers until the call's outputs are in place; see Ticket::order.
  void follow(const Ticket& ticket) { ticket.order(*device_, *compute_); }

  // Tells `accounts` when the work queued so far is done.
  void note_work(Accounts& accounts);

  // Marks the present point of the pass, for views made after it.
  void mark(std::size_t bucket);
  // Where the layers read a parameter.
  MutableTensorView weights(const Parameter& parameter, const Event* ready = nullptr) const;
  TensorView gradient(const Parameter& parameter, const Event* ready) const;
  const Event* event(std::size_t bucket) const { return marks_[bucket].get(); }

  int live() const { return pass_.live; }

  // Follows a pass's last work, and only enqueues. At most two passes are ended and unfinished.
  void end_pass();
  // Blocks until the oldest of those is over. Throws Error if the device failed.
  BatchMetrics finish();

 private:
  struct InputBuffers {
    Memory images;
    Memory labels;
    Memory seeds;
    int count = 0;
  };

  struct EndedPass {
    const BatchMetrics* metrics = nullptr;  // null if it had no samples
    std::future<std::string> failure;
  };

  float* array(KVStore& store, bool shared, std::size_t floats);

  Device* device_;
  DType type_;
  std::size_t image_bytes_;
  std::size_t parameter_floats_;
  std::vector<Memory> arrays_;
  float* weights_;
  float* gradients_;
  Memory rounded_weights_;
  Memory aside_;
  bool has_aside_ = false;
  std::array<InputBuffers, 2> inputs_;  // the running pass's, and the next one's
  Pass pass_;
  Memory metrics_;
  Mapping metrics_on_host_;  // of two passes, which take turns
  Memory metrics_pin_;
  std::deque<EndedPass> ended_;
  std::size_t passes_ = 0;
  std::unique_ptr<Replica> replica_;
  std::vector<std::unique_ptr<Event>> marks_;
  // Last, so that queued work ends before anything above is freed.
  std::unique_ptr<Stream> uploads_;
  std::unique_ptr<Stream> compute_;
};

}  // namespace paceline
