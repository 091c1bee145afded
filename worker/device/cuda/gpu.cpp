#include "worker/device/cuda/gpu.h"

#include <algorithm>

#include "common/base/units.h"
#include "worker/device/cuda/allocation_bounds.h"
#include "worker/device/cuda/layer_context.h"

namespace paceline::cuda {

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail("{} failed: {}", call, cudaGetErrorString(status));
}

cudaDeviceProp properties_of(int ordinal) {
  cudaDeviceProp properties{};
  PACELINE_CALL(cudaGetDeviceProperties, &properties, ordinal);
  return properties;
}

Gpu::Gpu(int number, Tuning how) : ordinal(number), tuning(how), properties(properties_of(number)) {
  if (const cudaError_t status = cudaSetDevice(ordinal); status != cudaSuccess) {
    fail("cannot use {}: {}.\nSee with nvidia-smi whether another program holds it or its memory.",
         name(), cudaGetErrorString(status));
  }
}

// The handles must be destroyed with their own device current.
Gpu::~Gpu() { cudaSetDevice(ordinal); }

void Gpu::select() const { PACELINE_CALL(cudaSetDevice, ordinal); }

std::string Gpu::name() const { return fmt::format("gpu:{}", ordinal); }

std::uint64_t Gpu::free_bytes() const {
  select();
  std::size_t free = 0;
  std::size_t total = 0;
  PACELINE_CALL(cudaMemGetInfo, &free, &total);
  return free;
}

Memory Gpu::allocate(std::size_t bytes) const {
  select();
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<std::size_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    fail(
        "out of memory on {} ({}): {} more is needed, and {} of {} is free.\nLower --batch-size, "
        "or use a 16-bit --dtype or more --gpus.",
        name(), properties.name, format_bytes(bytes), format_bytes(free_bytes()),
        format_bytes(properties.totalGlobalMem));
  }
  check(status, "cudaMalloc");
  AllocationBounds::all().add(memory, bytes);
  return {static_cast<std::byte*>(memory), [number = ordinal, bytes](std::byte* block) {
            AllocationBounds::all().remove(block, bytes);
            cudaSetDevice(number);
            cudaFree(block);
          }};
}

void Gpu::open_layers(const LibraryOpener& open_library) {
  const std::scoped_lock lock(launching);
  if (layers_) return;
  open_layer_libraries(open_library);
  select();
  layers_ = std::make_unique<LayerContext>(*this);
}

LayerContext& Gpu::layers() const {
  invariant(layers_ != nullptr, "a GPU is opened for layers before it computes any");
  return *layers_;
}

void Gpu::release(cudaStream_t stream) {
  const std::scoped_lock lock(launching);
  if (layers_) layers_->release(stream);
}

}  // namespace paceline::cuda
