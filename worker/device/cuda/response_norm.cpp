#include "worker/device/cuda/libraries/descriptors.h"
#include "worker/device/cuda/trial.h"

namespace paceline::cuda {
namespace {

class OwnResponseNorm final : public CudaKernel {
 public:
  using CudaKernel::CudaKernel;

 private:
  void run(const Launch& launch, const void* output_gradient, void* result) const {
    launch.stream.run(kernels::ResponseNorm{{static_cast<Index>(launch.input_count), spec().type},
                                            std::get<LocalResponseNorm>(spec().operation),
                                            spec().input.channels,
                                            launch.input,
                                            output_gradient,
                                            result});
  }

  void run_forward(const Launch& launch) override { run(launch, nullptr, launch.output); }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient != nullptr)
      run(launch, launch.output_gradient, launch.input_gradient);
  }
};

// For full batches.
class CudnnResponseNorm final : public CudaKernel {
 public:
  CudnnResponseNorm(Gpu& gpu, const LocalResponseNorm& operation, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        lrn_(describe_lrn(operation)),
        tensor_(describe_tensor(spec.type, spec.batch, spec.input)) {}

 private:
  void run_forward(const Launch& launch) override {
    auto* x = tensor_.get();
    PACELINE_CUDNN(cudnnLRNCrossChannelForward, gpu().layers().cudnn(), lrn_.get(),
                   CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, x, launch.input, &kZero, x, launch.output);
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    auto* x = tensor_.get();
    PACELINE_CUDNN(cudnnLRNCrossChannelBackward, gpu().layers().cudnn(), lrn_.get(),
                   CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, x, launch.output, x, launch.output_gradient,
                   x, launch.input, &kZero, x, launch.input_gradient);
  }

  LrnDescriptor lrn_;
  TensorDescriptor tensor_;
};

}  // namespace

// cuDNN has no kernel for bfloat16.
std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const LocalResponseNorm& op, const KernelSpec& spec) {
  invariant(op.size % 2 == 1, "a local response norm is centred on its channel");
  return choose(gpu, spec, std::make_unique<OwnResponseNorm>(gpu, spec), [&] {
    return spec.type == DType::kBFloat16 ? nullptr
                                         : std::make_unique<CudnnResponseNorm>(gpu, op, spec);
  });
}

}  // namespace paceline::cuda
