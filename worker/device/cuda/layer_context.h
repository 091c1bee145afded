#pragma once

#include <map>
#include <memory>
#include <string>

#include "worker/device/cuda/gpu.h"
#include "worker/device/cuda/libraries/cudnn_library.h"

struct cublasContext;

namespace paceline::cuda {

// The blending factors of cuDNN and cuBLAS, which are floats for all our types.
inline constexpr float kOne = 1;
inline constexpr float kZero = 0;

struct ConvolutionMethod;

// Whether a layer uses cuDNN's kernel or our own, and why.
struct KernelChoice {
  bool library = false;
  std::string method;
  std::string fallback;  // see Kernel::fallback
};

// Opens cuBLAS and cuDNN for the rest of the process. Throws Error that says how to get them.
void open_layer_libraries(const LibraryOpener& open_library);

// What the layers on one GPU share. Gpu::launching guards it.
class LayerContext {
 public:
  // The libraries are open, and the GPU is the current one. Throws Error.
  explicit LayerContext(const Gpu& gpu);
  LayerContext(const LayerContext&) = delete;
  LayerContext& operator=(const LayerContext&) = delete;
  ~LayerContext();

  // Points both handles at `stream`. If another stream was using them and the scratch memory, it
  // first waits for that one.
  void bind(cudaStream_t stream);
  // For a stream that is idle, and about to be destroyed.
  void release(cudaStream_t stream);

  cudnnHandle_t cudnn() const { return cudnn_.get(); }
  cublasContext* cublas() const { return cublas_.get(); }

  // Nothing in these outlives a launch.
  Scratch workspace;  // cuDNN's
  Scratch partials;
  Scratch tickets;       // zeros, before and after each reduction
  Scratch staged_input;  // or its gradient
  Scratch staged_output;
  Scratch staged_weights;
  Scratch staged_bias;

  // Layers that are alike are tuned once.
  std::map<std::string, std::shared_ptr<ConvolutionMethod>> convolutions;
  std::map<std::string, KernelChoice> choices;

 private:
  CudnnOwned<cudnnHandle_t, &CudnnLibrary::cudnnDestroy> cudnn_;
  std::shared_ptr<cublasContext> cublas_;
  cudaStream_t bound_ = nullptr;
};

}  // namespace paceline::cuda
