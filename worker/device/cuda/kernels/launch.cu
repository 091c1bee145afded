// The only file that nvcc compiles.

#include "worker/device/cuda/kernels/dispatch.h"

namespace paceline::cuda {
namespace {

constexpr Index kBlock = 256;

template <typename Function>
__global__ void __launch_bounds__(kBlock, kResidentThreads / kBlock)
    run_threads(Function function, Index threads) {
  const Index thread = blockIdx.x * kBlock + threadIdx.x;
  if (thread < threads) function(thread);
}

template <typename Phases>
__global__ void __launch_bounds__(kReductionBlock, kResidentThreads / kReductionBlock)
    run_reduction(Phases phases) {
  __shared__ __align__(kPackBytes) float shared[Phases::kSharedFloats];
  __shared__ bool last;
  phases.add_rows(blockIdx.x, threadIdx.x, shared);
  __syncthreads();
  phases.add_threads(blockIdx.x, threadIdx.x, shared);
  // Whoever sees this block's ticket must see its sums.
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    // After the last ticket the count wraps to zero.
    const Index final_ticket = phases.kernel.grid.slices - 1;
    last = atomicInc(phases.ticket(blockIdx.x), final_ticket) == final_ticket;
  }
  __syncthreads();
  if (!last) return;
  __threadfence();
  phases.add_blocks(blockIdx.x, threadIdx.x, shared);
  __syncthreads();
  phases.finish(blockIdx.x, threadIdx.x, shared);
}

struct Start {
  cudaStream_t stream;
  cudaError_t* status;

  // Unlike <<<...>>>, this call returns its own status, never one that an earlier call left behind.
  template <typename Function>
  void operator()(Index threads, Function function) const {
    if (threads == 0) return;
    void* arguments[] = {&function, &threads};
    *status = cudaLaunchKernel(run_threads<Function>, dim3((threads + kBlock - 1) / kBlock),
                               dim3(kBlock), arguments, 0, stream);
  }

  template <typename Phases>
  void operator()(Phases phases) const {
    void* arguments[] = {&phases};
    *status = cudaLaunchKernel(run_reduction<Phases>, dim3(phases.kernel.grid.blocks()),
                               dim3(kReductionBlock), arguments, 0, stream);
  }
};

}  // namespace

cudaError_t launch(cudaStream_t stream, const AnyKernel& kernel) {
  cudaError_t status = cudaSuccess;
  std::visit(Dispatch<Start>{{stream, &status}}, kernel);
  return status;
}

}  // namespace paceline::cuda
