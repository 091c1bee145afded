#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "worker/device/cuda/convolution/convolution_graph.h"
#include "worker/device/cuda/cuda_stream.h"

namespace paceline::cuda {

// Random arrays for one convolution, on which cuDNN's plans are checked and timed. It has the GPU's
// handles to itself while it lives.
class PlanTrial {
 public:
  struct Fault {
    std::string reason;  // empty if there is none
    bool wrong = false;  // the plan ran, and its result was wrong
  };

  PlanTrial(Gpu& gpu, const ConvolutionProblem& problem);

  // Compares a sample of the plan's result with the definition of the convolution.
  Fault check(const ExecutionPlan& plan);

  // In milliseconds, for a plan that has passed. See time_work.
  float time(const ExecutionPlan& plan, float to_beat);

 private:
  Memory random_array(Direction array);
  void compute_expected();
  void add_bias_relu();

  Gpu* gpu_;
  ConvolutionProblem problem_;
  Memory input_;
  Memory weights_;
  Memory output_;
  Memory bias_;
  ConvolutionArrays arrays_;
  void* result_ = nullptr;
  Scratch workspace_;                 // not the GPU's, which would keep the size of the greediest
  std::vector<std::size_t> checked_;  // places in the result's sample
  std::vector<float> expected_;       // at those places
  CudaStream stream_;
  std::unique_lock<std::mutex> lock_;
};

}  // namespace paceline::cuda
