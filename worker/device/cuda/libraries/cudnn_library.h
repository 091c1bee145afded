#pragma once

// cuDNN is opened when it is first needed, since another library's tensors need only the runtime.

#include <cudnn.h>

#include <memory>
#include <string>
#include <type_traits>

#include "worker/device/cuda/libraries/library_function.h"
#include "worker/device/gpu_module.h"

namespace paceline::cuda {

struct CudnnLibrary {
  static constexpr const char* kProduct = "cuDNN";
  void* library;

  PACELINE_LIBRARY_FUNCTION(cudnnBackendCreateDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnBackendDestroyDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnBackendExecute);
  PACELINE_LIBRARY_FUNCTION(cudnnBackendFinalize);
  PACELINE_LIBRARY_FUNCTION(cudnnBackendGetAttribute);
  PACELINE_LIBRARY_FUNCTION(cudnnBackendSetAttribute);
  PACELINE_LIBRARY_FUNCTION(cudnnBatchNormalizationBackwardEx);
  PACELINE_LIBRARY_FUNCTION(cudnnBatchNormalizationForwardTrainingEx);
  PACELINE_LIBRARY_FUNCTION(cudnnCreate);
  PACELINE_LIBRARY_FUNCTION(cudnnCreateActivationDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnCreateLRNDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnCreateTensorDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnDeriveBNTensorDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnDestroy);
  PACELINE_LIBRARY_FUNCTION(cudnnDestroyActivationDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnDestroyLRNDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnDestroyTensorDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnGetBatchNormalizationBackwardExWorkspaceSize);
  PACELINE_LIBRARY_FUNCTION(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize);
  PACELINE_LIBRARY_FUNCTION(cudnnGetBatchNormalizationTrainingExReserveSpaceSize);
  PACELINE_LIBRARY_FUNCTION(cudnnGetCudartVersion);
  PACELINE_LIBRARY_FUNCTION(cudnnGetErrorString);
  PACELINE_LIBRARY_FUNCTION(cudnnGetLastErrorString);
  PACELINE_LIBRARY_FUNCTION(cudnnGetVersion);
  PACELINE_LIBRARY_FUNCTION(cudnnLRNCrossChannelBackward);
  PACELINE_LIBRARY_FUNCTION(cudnnLRNCrossChannelForward);
  PACELINE_LIBRARY_FUNCTION(cudnnSetActivationDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnSetLRNDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnSetStream);
  PACELINE_LIBRARY_FUNCTION(cudnnSetTensor4dDescriptor);
};

// For the rest of the process; later calls do nothing. Throws Error.
void open_cudnn(const LibraryOpener& open_library);
const CudnnLibrary& cudnn_library();

// Throws Error that names `call`, unless it succeeded.
void check(cudnnStatus_t status, const char* call);
#define PACELINE_CUDNN(function, ...) \
  ::paceline::cuda::check(::paceline::cuda::cudnn_library().function(__VA_ARGS__), #function)

// With the detail that cuDNN keeps for this thread's last failure.
std::string explain(cudnnStatus_t status);

std::string cudnn_version_text();

// Owns one of cuDNN's objects. `Destroy` is a member of CudnnLibrary.
template <auto Destroy>
struct CudnnDestroyer {
  void operator()(auto* handle) const { (cudnn_library().*Destroy)(handle); }
};
template <typename Handle, auto Destroy>
using CudnnOwned = std::unique_ptr<std::remove_pointer_t<Handle>, CudnnDestroyer<Destroy>>;

}  // namespace paceline::cuda
