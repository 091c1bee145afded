// The operations without parameters that oneDNN does whole.

#include <utility>

#include "worker/device/cpu/cpu_kernel.h"
#include "worker/device/cpu/onednn.h"

namespace paceline::cpu {
namespace {

class WeightlessKernel final : public CpuKernel {
 public:
  using Factory = std::function<PrimitivePair(const Problem&, Scratch& kept)>;

  WeightlessKernel(const KernelSpec& spec, Factory factory)
      : CpuKernel(spec), primitives_([this, make = std::move(factory)](int live) {
          return make({live, this->spec().input, this->spec().output}, kept_);
        }) {}

 private:
  void run_forward(const Launch& launch) override {
    primitives_[launch.pass.live].forward({.input = launch.input, .output = launch.output},
                                          launch.workspace);
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    primitives_[launch.pass.live].backward({.input = launch.input,
                                            .output_gradient = launch.output_gradient,
                                            .input_gradient = launch.input_gradient},
                                           launch.workspace);
  }

  Scratch kept_{allocate_host};
  ByLiveCount<PrimitivePair> primitives_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const MaxPool& operation, const KernelSpec& spec) {
  return std::make_unique<WeightlessKernel>(spec, [=](const Problem& problem, Scratch& kept) {
    return max_pool_primitives(problem, operation.window, kept);
  });
}

std::unique_ptr<Kernel> make_kernel(const LocalResponseNorm& operation, const KernelSpec& spec) {
  return std::make_unique<WeightlessKernel>(spec, [=](const Problem& problem, Scratch& kept) {
    return lrn_primitives(problem, operation, kept);
  });
}

}  // namespace paceline::cpu
