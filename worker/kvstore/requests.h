#pragma once

// The arguments of a store's calls.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/tensor/optimizer.h"
#include "common/tensor/tensor_layout.h"
#include "worker/kvstore/tensor_view.h"
#include "worker/kvstore/whole_step.h"

namespace paceline {

// Unfinished calls on one key. This bounds memory when a caller runs ahead of a slow server.
inline constexpr std::size_t kMostCallsPerKey = 16;

// A string or an integer. An integer is the same key as its decimal string.
class Key {
 public:
  Key(std::string name) : name_(std::move(name)) {}
  Key(const char* name) : name_(name) {}
  template <std::integral Integer>
  Key(Integer number) : name_(std::to_string(number)) {}

  const std::string& name() const { return name_; }

 private:
  std::string name_;
};

struct KeyInit {
  Key key;
  TensorView value;                    // only worker 0's is read
  TensorLayout layout;                 // an empty shape stands for one axis
  std::optional<Optimizer> optimizer;  // none: the store's
  std::string counter_name;  // the model file also holds the key's update count under this name
  bool saved = true;         // false: the model file lacks the key's values
  bool zeros = false;        // nothing is sent, and `value` only gives the count and the type
  bool transient = false;    // checkpoints lack the key, and a resume does not look for it
};

// How the workers' values of one round become g. Each is first summed over the worker's devices.
enum class Reduction : std::uint8_t {
  kSum,   // rescale * the sum of weight * value
  kMean,  // the same, divided by the sum of the weights
  // The sum, divided by the number of workers in the round, those with weight zero included.
  kPerWorker,
};

// MXNet's 2-bit compression of pushes. Each element of weight * value is added to a residual, of
// which a push sends +threshold, -threshold or nothing.
struct GradientCompression {
  std::string type = "none";  // or "2bit"
  float threshold = 0.5F;
};

// Throws UsageError for another type, or a threshold that is not a positive number.
void validate(const GradientCompression& compression);

struct PushOptions {
  int priority = 0;  // larger goes first
  // Zero takes part in the round without values. If all are zero, the key stays as it is.
  double weight = 1;
  Reduction reduction = Reduction::kSum;
  std::optional<Optimizer> optimizer;   // for this push, in place of the key's or the store's
  std::optional<std::uint64_t> step;    // for messages; none: the number of earlier pushes
  std::optional<WholeStep> whole_step;  // the push takes effect only when that is committed
};

struct Pull {
  Key key;
  Outputs outputs;
};

struct PushPull {
  Key key;
  Values values;
  Outputs outputs;  // may be the values' own memory; none: only push
  PushOptions options;
};

// What a store holds of a key that lives on a device.
struct ResidentKey {
  // In float32: the values, and then the state of the optimizer that the key had at its init.
  std::vector<MutableTensorView> arrays;
  std::uint64_t updates = 0;  // that have made the state
};

enum class ReduceOp : std::uint8_t { kSum, kMin, kMax };

struct AllReduceOptions {
  ReduceOp op = ReduceOp::kSum;
  // Waits for no other worker: the result is over those that have made the call so far, each with
  // its latest values. The last of them sees all, and the name then starts afresh.
  bool partial = false;
};

// One tensor of a model file.
struct ModelTensor {
  std::string name;
  std::string dtype;  // as safetensors spells it: "F32", "BF16", "I64", "BOOL"...
  Shape shape;
  // Gives the row-major values, which need only last until the next tensor's are asked for.
  std::function<std::span<const std::byte>()> bytes;
  bool may_be_nonfinite = false;  // otherwise a NaN or an infinity fails the job, as divergence
};

// Where a table goes in a model file: to `prefix` + "weight", and if it grows, `prefix` + "ids".
struct ModelTable {
  std::string table;
  std::string prefix;
};

}  // namespace paceline
