#include "worker/device/cuda/layer_context.h"

#include "common/base/units.h"
#include "worker/device/cuda/libraries/cublas_library.h"
#include "worker/device/wheel_advice.h"

namespace paceline::cuda {
namespace {

// They are there before any stream goes on.
Memory allocate_zeros(const Gpu& gpu, std::size_t bytes) {
  Memory memory = gpu.allocate(bytes);
  cudaStream_t made = nullptr;
  PACELINE_CALL(cudaStreamCreateWithPriority, &made, cudaStreamNonBlocking, 0);
  const Owned<cudaStream_t, cudaStreamDestroy> stream(made);
  PACELINE_CALL(cudaMemsetAsync, memory.get(), 0, bytes, made);
  PACELINE_CALL(cudaStreamSynchronize, made);
  return memory;
}

}  // namespace

// Only cuBLAS's name tells the version of CUDA, so a PyTorch for another one shows there.
void open_layer_libraries(const LibraryOpener& open_library) {
  open_cublas(open_library);
  open_cudnn(open_library);
}

LayerContext::LayerContext(const Gpu& gpu)
    : workspace(gpu.make_scratch()),
      partials(gpu.make_scratch()),
      tickets([&gpu](std::size_t bytes) { return allocate_zeros(gpu, bytes); }),
      staged_input(gpu.make_scratch()),
      staged_output(gpu.make_scratch()),
      staged_weights(gpu.make_scratch()),
      staged_bias(gpu.make_scratch()) {
  // Such a cuDNN may start, and then fail in every layer.
  constexpr std::size_t kCudnnFromTuring = 9'11'00;
  if (gpu.before_turing() && cudnn_library().cudnnGetVersion() >= kCudnnFromTuring) {
    fail(
        "cuDNN {} cannot run on {} ({}).\nCards before Turing need a build with CUDA 12, and cuDNN "
        "9.10 or older.\n{}",
        cudnn_version_text(), gpu.name(), gpu.properties.name,
        wheel_advice("'nvidia-cudnn-cu12<9.11'"));
  }
  cudnnHandle_t cudnn = nullptr;
  if (const auto status = cudnn_library().cudnnCreate(&cudnn); status != CUDNN_STATUS_SUCCESS) {
    fail("cuDNN {} cannot start on {} ({}, {} free): {}", cudnn_version_text(), gpu.name(),
         gpu.properties.name, format_bytes(gpu.free_bytes()), explain(status));
  }
  cudnn_.reset(cudnn);
  cublasHandle_t cublas = nullptr;
  PACELINE_CUBLAS(cublasCreate_v2, &cublas);
  cublas_.reset(cublas, cublas_library().cublasDestroy_v2);
  PACELINE_CUBLAS(cublasSetMathMode, cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
}

// Plans go before the handle that they were made for.
LayerContext::~LayerContext() { convolutions.clear(); }

void LayerContext::bind(cudaStream_t stream) {
  if (stream == bound_) return;
  if (bound_ != nullptr) PACELINE_CALL(cudaStreamSynchronize, bound_);
  PACELINE_CUDNN(cudnnSetStream, cudnn(), stream);
  PACELINE_CUBLAS(cublasSetStream_v2, cublas(), stream);
  bound_ = stream;
}

void LayerContext::release(cudaStream_t stream) {
  if (stream != bound_) return;
  cudnn_library().cudnnSetStream(cudnn(), nullptr);
  cublas_library().cublasSetStream_v2(cublas(), nullptr);
  bound_ = nullptr;
}

}  // namespace paceline::cuda
