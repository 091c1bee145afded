#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>

#include "common/base/error.h"
#include "worker/device/gpu_module.h"
#include "worker/device/scratch.h"

namespace paceline::cuda {

// Throws Error that names `call`, unless it succeeded.
void check(cudaError_t status, const char* call);
#define PACELINE_CALL(function, ...) ::paceline::cuda::check(function(__VA_ARGS__), #function)

// Owns a handle of the CUDA runtime. A failure to destroy it has no remedy.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

class LayerContext;

// A GPU as one device's streams and kernels share it.
class Gpu {
 public:
  Gpu(int number, Tuning how);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  // Makes it the calling thread's current device. Every entry into the module starts with this.
  void select() const;
  std::string name() const;
  bool before_turing() const { return properties.major * 10 + properties.minor < 75; }
  Memory allocate(std::size_t bytes) const;
  Scratch make_scratch() const { return Scratch(std::bind_front(&Gpu::allocate, this)); }
  std::uint64_t free_bytes() const;

  // Opens cuDNN and cuBLAS, unless that has been done. Throws Error.
  void open_layers(const LibraryOpener& open_library);
  // After `open_layers`.
  LayerContext& layers() const;
  // For a stream that is idle, and about to be destroyed.
  void release(cudaStream_t stream);

  const int ordinal;
  const Tuning tuning;
  const cudaDeviceProp properties;
  // Whether a layer may use cuDNN's persistent kernels, whose blocks must all run at once.
  bool allows_persistent = true;

  // Held while a layer's work is queued. It guards `layers()`.
  std::mutex launching;

 private:
  std::unique_ptr<LayerContext> layers_;
};

cudaDeviceProp properties_of(int ordinal);

}  // namespace paceline::cuda
