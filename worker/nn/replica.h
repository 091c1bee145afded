#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/tensor/dtype.h"
#include "worker/device/device.h"
#include "worker/device/operations.h"
#include "worker/nn/graph.h"
#include "worker/nn/memory_plan.h"

namespace paceline {

struct ReplicaOptions {
  int batch = 0;
  // Device arrays of Graph::parameter_floats() floats, owned by the caller. The replica never
  // writes the weights, nor the gaps between gradients. `gradients` may be null unless it trains.
  float* weights = nullptr;
  float* gradients = nullptr;
  // For a device that computes in 16 bits: as many elements of `type`. Parameters of the kind
  // kWeight are then read here, and not in `weights`.
  const std::byte* rounded_weights = nullptr;
  // One value for each channel of the images, on the 0-255 scale.
  std::vector<float> mean;
  std::vector<float> deviation;
  float label_smoothing = 0;
  int top_k = 0;       // 0: none
  bool trains = true;  // if not, there is no backward, and far less memory is needed
  DType type = DType::kFloat32;
  int most_batch = 0;  // if it is more than `batch`, a pass may be as large as this
};

// What a replica prepares the kernel of that layer from.
KernelSpec layer_spec(const Graph& graph, const MemoryPlan& plan, std::size_t index,
                      const ReplicaOptions& options);

// One copy of a network on one device, with all its activations. It must outlive its queued work,
// and the device must outlive it; the graph need not. One thread calls, with one stream.
//
// A pass is begin, forward of every layer in order and, in training, backward of every layer in
// reverse. A layer's parameters are first read in its own forward and last read in its own
// backward, which overwrites their gradients. The gradient of a running statistic gets the batch's
// statistic times Pass::statistics_scale.
class Replica {
 public:
  // Throws Error if the device has no room, or cannot compute in `options.type`.
  Replica(Device& device, const Graph& graph, const ReplicaOptions& options);

  // About how many bytes a float32 replica takes on its device, apart from the
  // caller's arrays. Allocates nothing large, and saturates instead of overflowing.
  static std::uint64_t memory_needed(const Graph& graph, int batch, bool trains = true);

  // Queued work keeps the pass that it was queued under.
  void begin(const Pass& pass);

  // Both only enqueue.
  void forward(Stream& stream, std::size_t layer);
  void backward(Stream& stream, std::size_t layer);

  // Device memory: live x classes values of the replica's type. They are valid from the forward
  // of the layer before the loss until the next pass runs.
  const void* logits() const { return stages_.back().operands.input; }

 private:
  struct Stage {
    std::unique_ptr<Kernel> kernel;
    std::unique_ptr<Kernel> usual;  // unless null, for passes up to the usual batch
    Operands operands;
    bool has_backward = false;
  };

  Kernel& kernel_of(const Stage& stage) const;

  int batch_;  // the most
  int usual_batch_;
  bool trains_;
  Memory arena_;
  std::vector<Stage> stages_;
  Pass pass_;
};

}  // namespace paceline
