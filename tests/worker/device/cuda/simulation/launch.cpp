// Stands in for launch.cu.

#include <future>

#include "tests/worker/device/cuda/simulation/run_on_host.h"
#include "tests/worker/device/cuda/simulation/simulation.h"
#include "worker/device/cuda/kernels/dispatch.h"

namespace paceline::cuda {
namespace {

// With the quirk "needs-next-step", the first backward does not go on until the host has queued all
// of the next forward. A host that lets the GPU run dry between steps never does.
void hold_first_backward(cudaStream_t stream, const AnyKernel& kernel) {
  static std::promise<void> next_forward;
  static std::atomic<int> forwards = 0;
  if (std::holds_alternative<kernels::LossTotals>(kernel) && ++forwards == 2)
    next_forward.set_value();
  if (!std::holds_alternative<kernels::LossGradient>(kernel) || forwards != 1) return;
  const auto hold = [queued = next_forward.get_future().share()] {
    simulation::demand(queued.wait_for(std::chrono::seconds(30)) == std::future_status::ready,
                       "the next step is queued before this one ends");
  };
  simulation::enqueue(stream, hold, "");
}

void demand_arrays_on_gpu(int gpu, const kernels::UpdateList& list) {
  for (const WeightUpdate& update : std::span(list.arrays, list.count)) {
    simulation::demand_on_gpu(gpu, update.gradient, update.count * size_of(update.gradient_type));
    if (update.output == nullptr) continue;
    simulation::demand_on_gpu(gpu, update.output, update.count * size_of(update.output_type));
  }
}

struct QueueOnHost {
  cudaStream_t stream;

  template <typename Function>
  void operator()(Index threads, Function function) const {
    if (threads > 1 << 16 && simulation::has("large-grids-fall-short")) --threads;
    queue(threads, function);
  }

  template <typename Phases>
  void operator()(Phases phases) const {
    queue(phases);
  }

  template <typename... Work>
  void queue(Work... work) const {
    stream->computes = true;
    const auto run = [=] { simulation::RunOnHost()(work...); };
    simulation::enqueue(stream, run, "launches");
  }
};

}  // namespace

cudaError_t launch(cudaStream_t stream, const AnyKernel& kernel) {
  if (std::holds_alternative<kernels::Normalize>(kernel)) simulation::begin_steps();
  if (std::holds_alternative<kernels::Add>(kernel)) {
    simulation::demand(!simulation::has("add-crashes"), "this test crashes");
    if (simulation::has("add-faults") && stream->gpu == 1) simulation::break_gpu();
  }
  if (const auto* sum = std::get_if<kernels::Sum>(&kernel)) {
    for (int term = 0; term < sum->count; ++term) {
      simulation::demand_on_gpu(stream->gpu, sum->terms[term],
                                sum->grid.threads * size_of(sum->grid.type));
    }
  }
  if (const auto* update = std::get_if<kernels::Update>(&kernel)) {
    demand_arrays_on_gpu(stream->gpu, update->list);
  }
  if (const auto* squares = std::get_if<kernels::SumSquares>(&kernel)) {
    for (const SquareSum& sum : std::span(squares->arrays, squares->count)) {
      simulation::demand_on_gpu(stream->gpu, sum.values, sum.count * size_of(sum.type));
      simulation::demand_on_gpu(stream->gpu, sum.partials,
                                count_square_blocks(sum.count) * kPartialSquares * sizeof(double));
    }
  }
  if (simulation::has("needs-next-step")) hold_first_backward(stream, kernel);
  std::visit(Dispatch<QueueOnHost>{{stream}}, kernel);
  return cudaSuccess;
}

}  // namespace paceline::cuda
