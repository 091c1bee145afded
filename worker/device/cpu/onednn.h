#pragma once

// oneDNN's primitives on float32 NHWC arrays. onednn.cpp is the one place that knows how versions 2
// and 3 differ. A primitive is tied to a thread count, so make and run it on a stream's thread.

#include <functional>
#include <map>
#include <utility>

#include "worker/device/cpu/host_memory.h"
#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline::cpu {

// The sizes that a primitive is made for.
struct Problem {
  int samples = 0;
  ImageShape input;
  ImageShape output;
};

// The arrays of one call; each primitive uses those that it needs. Weights are OHWI.
struct PrimitiveArrays {
  const float* input = nullptr;
  float* output = nullptr;
  const float* weights = nullptr;
  const float* output_gradient = nullptr;
  float* input_gradient = nullptr;
  float* weight_gradient = nullptr;
};

// Overwrites its result. It uses the workspace's `weights` and `algorithm`.
using Primitive = std::function<void(const PrimitiveArrays&, Workspace&)>;

// An operation without weights. Backward follows forward, and uses what that kept.
struct PrimitivePair {
  Primitive forward;
  Primitive backward;
};

// `kept` holds what forward keeps for backward, and must outlive the result.
PrimitivePair max_pool_primitives(const Problem& problem, const Window& window, Scratch& kept);
PrimitivePair lrn_primitives(const Problem& problem, const LocalResponseNorm& lrn, Scratch& kept);

Primitive convolution_forward(const Problem& problem, const Window& window);
Primitive convolution_input_gradient(const Problem& problem, const Window& window);
Primitive convolution_weight_gradient(const Problem& problem, const Window& window);

// Makes a value for each live count when it is first seen. A run sees very few.
template <typename Value>
class ByLiveCount {
 public:
  explicit ByLiveCount(std::function<Value(int live)> make) : make_(std::move(make)) {}

  const Value& operator[](int live) {
    auto found = values_.find(live);
    if (found == values_.end()) found = values_.emplace(live, make_(live)).first;
    return found->second;
  }

 private:
  std::function<Value(int)> make_;
  std::map<int, Value> values_;
};

}  // namespace paceline::cpu
