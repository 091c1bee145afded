#pragma once

#include <algorithm>
#include <cmath>

#include "worker/device/cuda/kernels/reduction.h"

namespace paceline::simulation {

// Runs the very functions that the GPU runs, one thread after another. It goes backwards, which
// would show a kernel that counted on the order of its threads.
struct RunOnHost {
  using Index = cuda::Index;

  template <typename Function>
  void operator()(Index threads, const Function& function) const {
    for (Index thread = threads; thread-- > 0;) function(thread);
  }

  template <typename Phases>
  void operator()(const Phases& phases) const {
    for (Index block = phases.kernel.grid.blocks(); block-- > 0;) run_block(phases, block);
  }

  // As run_reduction does in launch.cu.
  template <typename Phases>
  void run_block(const Phases& phases, Index block) const {
    alignas(cuda::kPackBytes) float shared[Phases::kSharedFloats];
    std::ranges::fill(shared, NAN);
    const auto all = [&](auto phase) {
      (*this)(cuda::kReductionBlock, [&](Index thread) { (phases.*phase)(block, thread, shared); });
    };
    all(&Phases::add_rows);
    all(&Phases::add_threads);
    Index& ticket = *phases.ticket(block);
    const Index final_ticket = phases.kernel.grid.slices - 1;
    const bool last = ticket == final_ticket;
    ticket = ticket >= final_ticket ? 0 : ticket + 1;
    if (!last) return;
    all(&Phases::add_blocks);
    all(&Phases::finish);
  }
};

}  // namespace paceline::simulation
