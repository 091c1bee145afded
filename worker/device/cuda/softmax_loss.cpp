#include "worker/device/cuda/cuda_kernel.h"

namespace paceline::cuda {
namespace {

class SoftmaxLossKernel final : public CudaKernel {
 public:
  SoftmaxLossKernel(Gpu& gpu, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        shares_(gpu.allocate(sizeof(kernels::LossShare) * kernels::kLossShares * spec.batch)),
        samples_(gpu.allocate(sizeof(kernels::SampleLoss) * spec.batch)) {}

 private:
  kernels::SampleLoss* samples() const {
    return reinterpret_cast<kernels::SampleLoss*>(samples_.get());
  }

  kernels::Logits logits(const Launch& launch) const {
    return {launch.input, launch.pass.labels, static_cast<Index>(spec().input.size())};
  }

  void run_forward(const Launch& launch) override {
    const auto live = static_cast<Index>(launch.pass.live);
    auto* shares = reinterpret_cast<kernels::LossShare*>(shares_.get());
    launch.stream.run(
        kernels::LossShares{{live * kernels::kLossShares, spec().type}, logits(launch), shares});
    launch.stream.run(
        kernels::SampleLosses{{live, spec().type}, logits(launch), shares, samples()});
    launch.stream.run(kernels::LossTotals{1, samples(), live, static_cast<Index>(spec().top_k),
                                          launch.pass.metrics});
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    launch.stream.run(kernels::LossGradient{{static_cast<Index>(launch.input_count), spec().type},
                                            logits(launch),
                                            samples(),
                                            spec().label_smoothing,
                                            launch.pass.gradient_scale,
                                            launch.input_gradient});
  }

  Memory shares_;
  Memory samples_;  // kept from forward for backward
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const SoftmaxLoss& /*op*/, const KernelSpec& spec) {
  return std::make_unique<SoftmaxLossKernel>(gpu, spec);
}

}  // namespace paceline::cuda
