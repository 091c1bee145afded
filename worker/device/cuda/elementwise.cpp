// The layers that treat each element by itself.

#include <vector>

#include "worker/device/cuda/cuda_kernel.h"

namespace paceline::cuda {
namespace {

class NormalizeKernel final : public CudaKernel {
 public:
  NormalizeKernel(Gpu& gpu, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        channels_(spec.output.channels),
        affine_(gpu.allocate(2 * sizeof(float) * channels_)) {
    invariant(spec.mean.size() == channels_ && spec.deviation.size() == channels_,
              "each channel needs a mean and a deviation");
    std::vector<float> affine(2 * std::size_t{channels_});
    for (Index c = 0; c < channels_; ++c) {
      affine[c] = 1 / spec.deviation[c];
      affine[channels_ + c] = -spec.mean[c] / spec.deviation[c];
    }
    CudaStream stream(gpu);
    stream.copy(affine.data(), affine_.get(), affine.size() * sizeof(float));
    stream.synchronize();
  }

 private:
  void run_forward(const Launch& launch) override {
    const std::size_t count = launch.output_count;
    launch.stream.run(kernels::Normalize{over_packs(spec().type, count, count), launch.pass.images,
                                         floats(affine_), floats(affine_) + channels_, channels_,
                                         launch.output});
  }

  // Images have no gradient.
  void run_backward(const Launch& /*launch*/) override {}

  Index channels_;
  Memory affine_;  // scales, then shifts
};

class AddKernel final : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

 private:
  void run_forward(const Launch& launch) override {
    const std::size_t count = launch.output_count;
    launch.stream.run(kernels::Add{over_packs(spec().type, count, count), launch.input,
                                   launch.addend, launch.output});
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    launch.stream.copy(launch.output_gradient, launch.input_gradient,
                       launch.output_count * size_of(spec().type));
  }
};

// cuDNN's dropout draws by thread, and ours must draw by sample.
class DropoutKernel final : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

 private:
  void drop(const Launch& launch, const void* from, void* to) const {
    const auto& operation = std::get<Dropout>(spec().operation);
    launch.stream.run(kernels::Dropout{{static_cast<Index>(launch.input_count), spec().type},
                                       from,
                                       to,
                                       launch.pass.sample_seeds,
                                       operation.salt,
                                       static_cast<Index>(spec().input.size()),
                                       operation.rate});
  }

  void run_forward(const Launch& launch) override {
    if (launch.pass.training) return drop(launch, launch.input, launch.output);
    launch.stream.copy(launch.input, launch.output, launch.input_count * size_of(spec().type));
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient != nullptr)
      drop(launch, launch.output_gradient, launch.input_gradient);
  }
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const Normalize& /*op*/, const KernelSpec& spec) {
  return std::make_unique<NormalizeKernel>(gpu, spec);
}

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const Add& /*op*/, const KernelSpec& spec) {
  return std::make_unique<AddKernel>(gpu, spec);
}

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const Dropout& /*op*/, const KernelSpec& spec) {
  return std::make_unique<DropoutKernel>(gpu, spec);
}

}  // namespace paceline::cuda
