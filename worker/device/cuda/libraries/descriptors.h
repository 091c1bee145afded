#pragma once

// What cuDNN's calls for batch norm and local response norm take, which are outside its graph API.
// None of this needs a driver or a GPU.

#include "common/tensor/dtype.h"
#include "worker/device/cuda/libraries/cudnn_library.h"
#include "worker/device/operation.h"
#include "worker/image_shape.h"

namespace paceline::cuda {

using TensorDescriptor =
    CudnnOwned<cudnnTensorDescriptor_t, &CudnnLibrary::cudnnDestroyTensorDescriptor>;
using LrnDescriptor = CudnnOwned<cudnnLRNDescriptor_t, &CudnnLibrary::cudnnDestroyLRNDescriptor>;
using ActivationDescriptor =
    CudnnOwned<cudnnActivationDescriptor_t, &CudnnLibrary::cudnnDestroyActivationDescriptor>;

inline constexpr cudnnBatchNormMode_t kNormMode = CUDNN_BATCHNORM_SPATIAL_PERSISTENT;

cudnnDataType_t cudnn_type(DType type);

// Packed NHWC.
TensorDescriptor describe_tensor(DType type, int samples, ImageShape shape);

// Of batch norm's parameters, which are float32 for all our types.
TensorDescriptor describe_norm_parameters(const TensorDescriptor& input);

ActivationDescriptor describe_relu();
LrnDescriptor describe_lrn(const LocalResponseNorm& operation);

}  // namespace paceline::cuda
