#include <algorithm>
#include <array>

#include "worker/device/cuda/libraries/descriptors.h"
#include "worker/device/cuda/trial.h"

namespace paceline::cuda {
namespace {

// Some arrays of one float for each channel, each aligned as cuDNN and packs need.
class ChannelArrays {
 public:
  ChannelArrays(const Gpu& gpu, int channels, int arrays)
      : stride_((channels + std::size_t{63}) / 64 * 64),
        memory_(gpu.allocate(arrays * stride_ * sizeof(float))) {}

  float* operator[](int index) const { return floats(memory_) + index * stride_; }

 private:
  std::size_t stride_;
  Memory memory_;
};

class OwnBatchNorm final : public CudaKernel {
 public:
  OwnBatchNorm(Gpu& gpu, const BatchNorm& operation, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        operation_(operation),
        channels_(spec.input.channels),
        arrays_(gpu, spec.input.channels, kernels::NormState::kArrays),
        state_{arrays_[0], arrays_[1], arrays_[2], arrays_[3], arrays_[4], arrays_[5]} {
    output_reduction(spec.batch, kSums);
    if (operation.relu && operation.adds && spec.trains) {
      mask_ = gpu.allocate(output_sweep(spec.batch).packs);
    }
  }

 private:
  static constexpr int kSums = kernels::NormBatchStatistics::kSums;
  static_assert(kSums == kernels::NormParameterGradients::kSums);

  std::uint8_t* mask() const { return reinterpret_cast<std::uint8_t*>(mask_.get()); }

  void run_forward(const Launch& launch) override {
    const Pass& pass = launch.pass;
    const kernels::NormAffine affine{operation_, launch.parameters, state_};
    if (pass.training) {
      launch.stream.run(
          kernels::NormBatchStatistics{output_reduction(pass.live, kSums), launch.input, affine});
    } else {
      launch.stream.run(kernels::NormRunningStatistics{channels_, affine});
    }
    launch.stream.run(kernels::NormApply{output_sweep(pass.live), launch.input, launch.addend,
                                         launch.output, state_, operation_.relu,
                                         pass.training ? mask() : nullptr});
  }

  void run_backward(const Launch& launch) override {
    invariant(spec().trains, "batch norm was prepared for its backward");
    const Pass& pass = launch.pass;
    const kernels::NormBackward norm{launch.input, launch.output_gradient,
                                     operation_.relu && !operation_.adds, state_};
    launch.stream.run(kernels::NormParameterGradients{output_reduction(pass.live, kSums), norm,
                                                      mask(), operation_, pass.statistics_scale,
                                                      launch.gradients});
    if (launch.input_gradient == nullptr) return;
    launch.stream.run(kernels::NormInputGradient{output_sweep(pass.live), norm,
                                                 launch.input_gradient, spec().accumulates});
  }

  BatchNorm operation_;
  Index channels_;
  ChannelArrays arrays_;
  kernels::NormState state_;
  Memory mask_;  // of a ReLU after an addend, kept from forward for backward
};

// For full batches in training.
class CudnnBatchNorm final : public CudaKernel {
 public:
  CudnnBatchNorm(Gpu& gpu, const BatchNorm& operation, const KernelSpec& spec)
      : CudaKernel(gpu, spec),
        operation_(operation),
        fusion_(!operation.relu  ? CUDNN_BATCHNORM_OPS_BN
                : operation.adds ? CUDNN_BATCHNORM_OPS_BN_ADD_ACTIVATION
                                 : CUDNN_BATCHNORM_OPS_BN_ACTIVATION),
        tensor_(describe_tensor(spec.type, spec.batch, spec.input)),
        parameters_(describe_norm_parameters(tensor_)),
        relu_(operation.relu ? describe_relu() : nullptr),
        arrays_(gpu, spec.input.channels, 4) {
    const std::scoped_lock lock(gpu.launching);
    auto* x = tensor_.get();
    std::size_t forward = 0;
    std::size_t backward = 0;
    PACELINE_CUDNN(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, gpu.layers().cudnn(),
                   kNormMode, fusion_, x, addend(), x, parameters_.get(), relu_.get(), &forward);
    PACELINE_CUDNN(cudnnGetBatchNormalizationBackwardExWorkspaceSize, gpu.layers().cudnn(),
                   kNormMode, fusion_, x, x, x, addend(), x, parameters_.get(), relu_.get(),
                   &backward);
    PACELINE_CUDNN(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, gpu.layers().cudnn(),
                   kNormMode, fusion_, relu_.get(), x, &reserve_bytes_);
    workspace_bytes_ = std::max(forward, backward);
    reserve_ = gpu.allocate(reserve_bytes_);
  }

 private:
  enum Array : std::uint8_t { kMean, kVariance, kSavedMean, kSavedInverseDeviation };

  cudnnTensorDescriptor_t addend() const { return operation_.adds ? tensor_.get() : nullptr; }

  // With an averaging factor of 1, the running statistics become the batch's mean and unbiased
  // variance. They are zeroed first, as zero times a NaN would stay.
  void run_forward(const Launch& launch) override {
    launch.stream.zero(arrays_[kMean], (arrays_[kSavedMean] - arrays_[kMean]) * sizeof(float));
    auto* x = tensor_.get();
    PACELINE_CUDNN(cudnnBatchNormalizationForwardTrainingEx, gpu().layers().cudnn(), kNormMode,
                   fusion_, &kOne, &kZero, x, launch.input, addend(), launch.addend, x,
                   launch.output, parameters_.get(), launch.parameters.weight,
                   launch.parameters.bias, 1.0, arrays_[kMean], arrays_[kVariance],
                   operation_.epsilon, arrays_[kSavedMean], arrays_[kSavedInverseDeviation],
                   relu_.get(), gpu().layers().workspace.reserve(workspace_bytes_),
                   workspace_bytes_, reserve_.get(), reserve_bytes_);
  }

  void run_backward(const Launch& launch) override {
    // cuDNN does not promise that the addend's gradient may lie on the output's.
    const std::size_t bytes = launch.output_count * size_of(spec().type);
    void* addend_gradient = operation_.adds ? gpu().layers().staged_output.reserve(bytes) : nullptr;
    auto* x = tensor_.get();
    PACELINE_CUDNN(cudnnBatchNormalizationBackwardEx, gpu().layers().cudnn(), kNormMode, fusion_,
                   &kOne, spec().accumulates ? &kOne : &kZero, &kOne, &kZero, x, launch.input,
                   operation_.relu ? x : nullptr, operation_.relu ? launch.output : nullptr, x,
                   launch.output_gradient, addend(), addend_gradient, x, launch.input_gradient,
                   parameters_.get(), launch.parameters.weight, launch.parameters.bias,
                   launch.gradients.weight, launch.gradients.bias, operation_.epsilon,
                   arrays_[kSavedMean], arrays_[kSavedInverseDeviation], relu_.get(),
                   gpu().layers().workspace.reserve(workspace_bytes_), workspace_bytes_,
                   reserve_.get(), reserve_bytes_);
    if (operation_.adds) launch.stream.copy(addend_gradient, launch.output_gradient, bytes);
    const auto report = [&](const void* statistic, float* to) {
      launch.stream.sum({&statistic, 1}, DType::kFloat32, launch.pass.statistics_scale, to,
                        spec().input.channels);
    };
    report(arrays_[kMean], launch.gradients.mean);
    report(arrays_[kVariance], launch.gradients.variance);
  }

  BatchNorm operation_;
  cudnnBatchNormOps_t fusion_;
  TensorDescriptor tensor_;
  TensorDescriptor parameters_;
  ActivationDescriptor relu_;
  ChannelArrays arrays_;
  std::size_t workspace_bytes_ = 0;
  std::size_t reserve_bytes_ = 0;
  Memory reserve_;  // kept from forward for backward
};

// cuDNN fuses a ReLU only for 16-bit channels in fours, and an addend only with a ReLU. It always
// has a scale, writes the input's gradient, and divides by one less than the number of pixels.
bool suits_cudnn(const BatchNorm& op, const KernelSpec& spec) {
  const bool fuses = spec.type != DType::kFloat32 && spec.input.channels % 4 == 0;
  return (op.relu ? fuses : !op.adds) && !op.fixed_scale && spec.wants_input_gradient &&
         spec.batch > 1;
}

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const BatchNorm& op, const KernelSpec& spec) {
  return choose(gpu, spec, std::make_unique<OwnBatchNorm>(gpu, op, spec), [&] {
    return suits_cudnn(op, spec) && gpu.allows_persistent
               ? std::make_unique<CudnnBatchNorm>(gpu, op, spec)
               : nullptr;
  });
}

}  // namespace paceline::cuda
