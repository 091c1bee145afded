#pragma once

// One convolution in cuDNN's graph API: the engines that can compute it, and their plans. Only
// ExecutionPlan::execute needs a GPU.

#include <cstdint>
#include <memory>
#include <vector>

#include "worker/device/cuda/kernels/convolution_problem.h"
#include "worker/device/cuda/layer_context.h"
#include "worker/device/cuda/libraries/backend_descriptor.h"

namespace paceline::cuda {

// The card that plans are for: that of a handle, or else one that is only described, which cuDNN
// allows from 9.8 on.
struct PlanTarget {
  cudnnHandle_t handle = nullptr;
  const BackendDescriptor* description = nullptr;
};

// One of cuDNN's engines, with one setting of its knobs.
struct Engine {
  std::shared_ptr<const std::vector<BackendDescriptor>> graph;  // what `configuration` refers to
  BackendDescriptor configuration;
  std::int64_t index = 0;    // cuDNN's, among the engines for this kind of graph
  bool recommended = false;  // by the heuristics; otherwise it is one of cuDNN's last resorts
  bool tensor_cores = false;
  bool compiles = false;  // its plan is compiled at run time, which takes about a second
};

// In cuDNN's order, and the recommended ones first. None lowers the precision of its inputs or of
// its sums, other than by TF32. Throws Error if cuDNN refuses the graph.
std::vector<Engine> find_engines(const PlanTarget& target, const ConvolutionProblem& problem,
                                 bool deterministic);

// Tells a plan where its arrays are. All are aligned to 16 bytes.
BackendDescriptor describe_arrays(const ConvolutionArrays& arrays, void* workspace);

class ExecutionPlan {
 public:
  // Throws Error if cuDNN refuses.
  ExecutionPlan(const PlanTarget& target, Engine engine);

  const Engine& engine() const { return engine_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  // Queues the work on the handle's stream. A status of the category "not supported" has left the
  // result untouched.
  cudnnStatus_t execute(cudnnHandle_t handle, const ConvolutionArrays& arrays,
                        Scratch& workspace) const;

 private:
  Engine engine_;
  BackendDescriptor plan_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace paceline::cuda
