#pragma once

// The arithmetic of layers: an operation is prepared once into a kernel, which is then launched on
// a stream for any number of samples up to the batch. All pointers name memory of the device.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "common/tensor/dtype.h"
#include "worker/device/device.h"
#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline {

// Totals over the live samples of one pass.
struct BatchMetrics {
  double loss = 0;          // cross-entropy, without label smoothing
  std::uint32_t top_1 = 0;  // of equal logits, the lower class wins
  std::uint32_t top_k = 0;
};

// What changes from one batch to the next.
struct Pass {
  bool training = true;  // if not: batch norm uses its running statistics, and dropout is off
  int live = 0;          // the samples in use, from 1 to the batch
  const std::uint8_t* images = nullptr;  // NHWC
  const std::int32_t* labels = nullptr;
  const std::uint64_t* sample_seeds = nullptr;  // read only by dropout, in training
  float gradient_scale = 1;         // multiplies the gradient of the loss summed over samples
  float statistics_scale = 1;       // multiplies the batch statistics that backward reports
  BatchMetrics* metrics = nullptr;  // overwritten by the loss's forward
};

// Everything about a kernel that never changes.
struct KernelSpec {
  Operation operation;
  ImageShape input;  // of one sample
  ImageShape output;
  int batch = 0;
  DType type = DType::kFloat32;  // of activations and their gradients; parameters are float32
  // Backward adds to the input's gradient instead of overwriting it. Only for Convolution and
  // BatchNorm.
  bool accumulates = false;
  // Whether backward will be called, and with an input gradient. They only spare a device the
  // tuning of work that will not come.
  bool trains = true;
  bool wants_input_gradient = true;

  // For Normalize: one value for each channel, on the 0-255 scale.
  std::vector<float> mean;
  std::vector<float> deviation;

  // For SoftmaxLoss.
  float label_smoothing = 0;
  int top_k = 0;
};

// The parameters of one operation, or their gradients. Those that it lacks are null.
struct ParameterPointers {
  float* weight = nullptr;
  float* bias = nullptr;
  float* mean = nullptr;
  float* variance = nullptr;
};

// The memory of one launch. No two of the arrays that a launch uses overlap.
struct Operands {
  const void* input = nullptr;
  const void* addend = nullptr;
  void* output = nullptr;
  ParameterPointers parameters;  // only read
  // A Convolution or a Dense of a 16-bit type reads its weights here, in that type, and never reads
  // `parameters.weight`.
  const void* rounded_weights = nullptr;

  // Backward may overwrite this. If there is an addend, it leaves the addend's gradient here.
  void* output_gradient = nullptr;
  void* input_gradient = nullptr;  // null: not wanted
  // Overwritten by backward. `mean` and `variance` get the batch's mean and unbiased variance.
  ParameterPointers gradients;
};

// Must outlive its queued work. All its launches go to one stream, of the device that made it.
// Kernels of one device that use different streams may wait for each other.
class Kernel {
 public:
  virtual ~Kernel() = default;

  // Both only enqueue, and copy their arguments. Backward follows a training forward of the same
  // pass; of the activations it reads only those that backward_reads names.
  virtual void forward(Stream& stream, const Operands& operands, const Pass& pass) = 0;
  virtual void backward(Stream& stream, const Operands& operands, const Pass& pass) = 0;

  // How it computes, where the device had a choice.
  virtual std::string method() const { return {}; }

  // Why a slower way stands in for the one that the device should have had, or nothing.
  virtual std::string fallback() const { return {}; }
};

class Operations {
 public:
  virtual ~Operations() = default;

  virtual bool computes_in(DType type) const = 0;

  // Throws Error if the device cannot compute in `spec.type`. It may run the operation, so no other
  // kernel of the device is being launched meanwhile.
  virtual std::unique_ptr<Kernel> prepare(const KernelSpec& spec) = 0;
};

}  // namespace paceline
