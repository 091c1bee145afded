#include "worker/device/cuda/cuda_kernel.h"

namespace paceline::cuda {

void CudaKernel::enqueue(void (CudaKernel::*run)(const Launch&), Stream& stream,
                         const Operands& operands, const Pass& pass) {
  invariant(pass.live >= 1 && pass.live <= spec_.batch, "the live count must fit the batch");
  auto& queue = dynamic_cast<CudaStream&>(stream);
  const std::scoped_lock lock(gpu_->launching);
  gpu_->select();
  gpu_->layers().bind(queue.handle());
  (this->*run)(
      {operands, queue, pass, spec_.input.size() * pass.live, spec_.output.size() * pass.live});
}

void CudaKernel::forward(Stream& stream, const Operands& operands, const Pass& pass) {
  enqueue(&CudaKernel::run_forward, stream, operands, pass);
}

void CudaKernel::backward(Stream& stream, const Operands& operands, const Pass& pass) {
  enqueue(&CudaKernel::run_backward, stream, operands, pass);
}

// All its threads run at once, so none is left to finish alone.
Sweep CudaKernel::output_sweep(int live) const {
  const ImageShape& shape = spec_.output;
  return plan_sweep(spec_.type, shape.size() / shape.channels * live, shape.channels,
                    std::size_t{kResidentThreads} * gpu_->properties.multiProcessorCount);
}

ReductionGrid CudaKernel::output_reduction(int live, int sums) const {
  const ImageShape& shape = spec_.output;
  ReductionGrid grid =
      plan_reduction(spec_.type, shape.size() / shape.channels * live, shape.channels,
                     kResidentThreads / kReductionBlock * gpu_->properties.multiProcessorCount);
  grid.partials = gpu_->layers().partials.floats(grid.partial_count(sums));
  grid.tickets =
      reinterpret_cast<Index*>(gpu_->layers().tickets.reserve(grid.tiles * sizeof(Index)));
  return grid;
}

const void* CudaKernel::product_weights(const Launch& launch) const {
  if (spec_.type == DType::kFloat32) return launch.parameters.weight;
  invariant(launch.rounded_weights != nullptr, "a 16-bit layer is given rounded weights");
  return launch.rounded_weights;
}

void CudaKernel::activate(const Launch& launch, Activation activation) const {
  const float* bias = launch.parameters.bias;
  if (bias == nullptr && activation == Activation::kNone) return;
  launch.stream.run(
      kernels::Activate{output_sweep(launch.pass.live), launch.output, bias, activation});
}

void CudaKernel::deactivate(const Launch& launch, Activation activation) const {
  float* bias = launch.gradients.bias;
  if (bias == nullptr && activation == Activation::kNone) return;
  launch.stream.run(
      kernels::Deactivate{output_reduction(launch.pass.live, kernels::Deactivate::kSums),
                          launch.output, launch.output_gradient, activation, bias});
}

}  // namespace paceline::cuda
