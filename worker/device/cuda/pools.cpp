// cuDNN's pools are not tried. The backward of its max pool reads the input and the output again,
// where ours reads one byte for each output.

#include "worker/device/cuda/cuda_kernel.h"

namespace paceline::cuda {
namespace {

class PoolKernel : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

 protected:
  PackedGrid over(std::size_t count) const {
    return over_packs(spec().type, count, spec().input.channels);
  }

  kernels::Plane plane(const ImageShape& shape) const {
    return {shape.height, shape.width, shape.channels / lanes_for(spec().type, shape.channels)};
  }
};

class MaxPoolKernel final : public PoolKernel {
 public:
  MaxPoolKernel(Gpu& gpu, const MaxPool& operation, const KernelSpec& spec)
      : PoolKernel(gpu, spec),
        window_(operation.window),
        winners_(gpu.allocate(spec.output.size() * spec.batch)) {
    invariant(window_.size <= 16, "a place in a pool's window fits in a byte");
  }

 private:
  std::uint8_t* winners() const { return reinterpret_cast<std::uint8_t*>(winners_.get()); }

  void run_forward(const Launch& launch) override {
    launch.stream.run(kernels::MaxPool{over(launch.output_count), window_, plane(spec().input),
                                       plane(spec().output), launch.input, launch.output,
                                       winners()});
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    launch.stream.run(kernels::MaxPoolGradient{
        over(launch.input_count), window_, plane(spec().input), plane(spec().output),
        launch.output_gradient, launch.input_gradient, winners()});
  }

  Window window_;
  Memory winners_;
};

class AveragePoolKernel final : public PoolKernel {
 public:
  using PoolKernel::PoolKernel;

 private:
  void run_forward(const Launch& launch) override {
    launch.stream.run(kernels::AveragePool{over(launch.output_count), plane(spec().input),
                                           plane(spec().output), launch.input, launch.output,
                                           false});
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    launch.stream.run(kernels::AveragePool{over(launch.input_count), plane(spec().output),
                                           plane(spec().input), launch.output_gradient,
                                           launch.input_gradient, true});
  }
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const MaxPool& op, const KernelSpec& spec) {
  return std::make_unique<MaxPoolKernel>(gpu, op, spec);
}

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const AdaptiveAveragePool& /*op*/,
                                    const KernelSpec& spec) {
  return std::make_unique<AveragePoolKernel>(gpu, spec);
}

}  // namespace paceline::cuda
