#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "worker/device/cuda/convolution/convolution_graph.h"

namespace paceline::cuda {

// cuDNN has no plan that works for a convolution.
class NoPlan : public Error {
 public:
  NoPlan(const std::string& message, bool wrong) : Error(message), wrong_results(wrong) {}

  bool wrong_results;  // a plan ran, and its result was wrong
};

// The plans of one convolution in one direction, one for each size of batch.
class ConvolutionPlans {
 public:
  // Tries plans out at the full batch, and takes the fastest, or with Tuning::kDeterministic the
  // first. Throws NoPlan.
  ConvolutionPlans(Gpu& gpu, const ConvolutionProblem& full);

  // Queues the work on the stream that the GPU's handles are bound to. The first call for a short
  // batch asks cuDNN's heuristics, and allocates only if no plan fits the workspace that was
  // reserved. Throws NoPlan.
  void run(int samples, const ConvolutionArrays& arrays);

  // Such as "62t": the full batch's engine, and whether it uses tensor cores.
  std::string method() const;
  // See Kernel::fallback.
  const std::string& fallback() const { return fallback_; }

 private:
  void tune();
  ExecutionPlan plan_and_run(int samples, const ConvolutionArrays& arrays) const;
  std::vector<Engine> engines_for(int samples) const;
  [[noreturn]] void give_up(int samples, const std::string& reason) const;

  Gpu* gpu_;
  ConvolutionProblem full_;
  std::map<int, ExecutionPlan> plans_;  // by the size of the batch
  std::set<std::int64_t> passed_;       // engines, by what their trials showed
  std::set<std::int64_t> wrong_;
  std::size_t reserved_bytes_ = 0;
  std::string fallback_;
};

}  // namespace paceline::cuda
