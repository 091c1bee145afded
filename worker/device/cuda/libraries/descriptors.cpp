#include "worker/device/cuda/libraries/descriptors.h"

namespace paceline::cuda {
namespace {

template <typename Descriptor>
Descriptor create(cudnnStatus_t (*function)(typename Descriptor::pointer*)) {
  typename Descriptor::pointer handle = nullptr;
  check(function(&handle), "creating a cuDNN descriptor");
  return Descriptor(handle);
}

}  // namespace

cudnnDataType_t cudnn_type(DType type) {
  if (type == DType::kFloat32) return CUDNN_DATA_FLOAT;
  return type == DType::kFloat16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

// The sizes come in the order N, C, H, W whatever the layout.
TensorDescriptor describe_tensor(DType type, int samples, ImageShape shape) {
  auto tensor = create<TensorDescriptor>(cudnn_library().cudnnCreateTensorDescriptor);
  PACELINE_CUDNN(cudnnSetTensor4dDescriptor, tensor.get(), CUDNN_TENSOR_NHWC, cudnn_type(type),
                 samples, shape.channels, shape.height, shape.width);
  return tensor;
}

TensorDescriptor describe_norm_parameters(const TensorDescriptor& input) {
  auto tensor = create<TensorDescriptor>(cudnn_library().cudnnCreateTensorDescriptor);
  PACELINE_CUDNN(cudnnDeriveBNTensorDescriptor, tensor.get(), input.get(), kNormMode);
  return tensor;
}

ActivationDescriptor describe_relu() {
  auto relu = create<ActivationDescriptor>(cudnn_library().cudnnCreateActivationDescriptor);
  PACELINE_CUDNN(cudnnSetActivationDescriptor, relu.get(), CUDNN_ACTIVATION_RELU,
                 CUDNN_PROPAGATE_NAN, 0);
  return relu;
}

// cuDNN divides alpha by the size itself.
LrnDescriptor describe_lrn(const LocalResponseNorm& operation) {
  auto lrn = create<LrnDescriptor>(cudnn_library().cudnnCreateLRNDescriptor);
  PACELINE_CUDNN(cudnnSetLRNDescriptor, lrn.get(), operation.size, operation.alpha, operation.beta,
                 operation.k);
  return lrn;
}

}  // namespace paceline::cuda
