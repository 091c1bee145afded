#pragma once

// cuBLAS is opened with cuDNN. Few files include this, as cuBLAS's header brings in the large ones
// for 16-bit types.

#include <cublas_v2.h>

#include "worker/device/cuda/libraries/library_function.h"
#include "worker/device/gpu_module.h"

namespace paceline::cuda {

struct CublasLibrary {
  static constexpr const char* kProduct = "cuBLAS";
  void* library;

  PACELINE_LIBRARY_FUNCTION(cublasCreate_v2);
  PACELINE_LIBRARY_FUNCTION(cublasDestroy_v2);
  PACELINE_LIBRARY_FUNCTION(cublasGetStatusName);
  PACELINE_LIBRARY_FUNCTION(cublasSetMathMode);
  PACELINE_LIBRARY_FUNCTION(cublasSetStream_v2);

  // The header overloads this name. The cast fails to compile unless one overload has this type.
  using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);
  decltype(static_cast<Gemm*>(&::cublasGemmEx)) cublasGemmEx =
      find_function<Gemm>(library, kProduct, "cublasGemmEx");
};

// For the rest of the process; later calls do nothing. Throws Error.
void open_cublas(const LibraryOpener& open_library);
const CublasLibrary& cublas_library();

// Throws Error that names `call`, unless it succeeded.
void check(cublasStatus_t status, const char* call);
#define PACELINE_CUBLAS(function, ...) \
  ::paceline::cuda::check(::paceline::cuda::cublas_library().function(__VA_ARGS__), #function)

}  // namespace paceline::cuda
