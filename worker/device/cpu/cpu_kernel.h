#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "worker/device/cpu/host_memory.h"
#include "worker/device/operations.h"

namespace paceline::cpu {

// One launch, as a kernel sees it on the stream's thread. See Operands for the arrays.
struct Launch {
  const float* input;
  const float* addend;
  float* output;
  float* output_gradient;
  float* input_gradient;
  ParameterPointers parameters;
  ParameterPointers gradients;
  Pass pass;
  std::size_t input_count;  // elements over the live samples
  std::size_t output_count;
  Workspace& workspace;
};

// Carries launches to the stream's thread, so that a subclass is plain synchronous code.
class CpuKernel : public Kernel {
 public:
  explicit CpuKernel(KernelSpec spec) : spec_(std::move(spec)) {}

  void forward(Stream& stream, const Operands& operands, const Pass& pass) final;
  void backward(Stream& stream, const Operands& operands, const Pass& pass) final;

 protected:
  const KernelSpec& spec() const { return spec_; }

 private:
  virtual void run_forward(const Launch& launch) = 0;
  virtual void run_backward(const Launch& launch) = 0;

  Launch describe(const Operands& operands, const Pass& pass, Workspace& workspace) const;

  KernelSpec spec_;
};

// Each is defined in the file named after its operation, or else in weightless.cpp.
std::unique_ptr<Kernel> make_kernel(const Normalize& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const Convolution& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const Dense& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const BatchNorm& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const Add& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const MaxPool& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const AdaptiveAveragePool& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const LocalResponseNorm& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const Dropout& operation, const KernelSpec& spec);
std::unique_ptr<Kernel> make_kernel(const SoftmaxLoss& operation, const KernelSpec& spec);

}  // namespace paceline::cpu
