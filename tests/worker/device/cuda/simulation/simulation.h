#pragma once

// Stand-ins for the CUDA runtime, cuDNN, cuBLAS and NCCL that compute on the CPU. Linked to the
// CUDA module's own code they make a module that runs without a GPU: our kernels run thread by
// thread, on streams that are late. They follow our reading of NVIDIA's documentation, so they
// prove our logic, and nothing about a real card.

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <string_view>
#include <vector>

#include "common/tensor/dtype.h"
#include "worker/device/cpu/cpu_stream.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is CUDA's
struct CUstream_st {
  int gpu;
  bool urgent;
  paceline::cpu::CpuStream queue;
  std::atomic<bool> computes = false;  // it has been given a kernel
};

namespace paceline::simulation {

// Whether the variable SIMULATED lists this word, which gives the simulated host a quirk.
bool has(std::string_view quirk);

// Ends the process unless `holds`: the module has broken a rule of the real libraries.
void demand(bool holds, const char* rule);

// The memory lies in one allocation of `gpu`.
void demand_on_gpu(int gpu, const void* memory, std::size_t bytes);

// Queues work on a stream of the current GPU, and counts it under `kind` unless that is empty.
void enqueue(cudaStream_t stream, std::function<void()> work,
             std::string_view kind = "library_calls");

// From now on the current GPU refuses every call, as after a kernel's fault.
void break_gpu();

// From now on, with the quirk "frozen-memory", allocations fail.
void begin_steps();

// An array that a library is given. The real ones want it aligned.
struct Array {
  Array(cudaStream_t stream, const void* first, DType element, std::size_t size);

  std::vector<float> read() const;
  // Adds `beta` times what was there, which is not read if that is zero.
  void write(std::vector<float> values, float beta = 0) const;

  void* data;
  DType type;
  std::size_t count;
};

}  // namespace paceline::simulation
