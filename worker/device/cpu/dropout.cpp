#include "common/base/random.h"
#include "worker/device/cpu/cpu_kernel.h"
#include "worker/device/cpu/parallel.h"

namespace paceline::cpu {
namespace {

// Keeps no mask: backward draws the same numbers again.
class DropoutKernel final : public CpuKernel {
 public:
  DropoutKernel(const Dropout& operation, const KernelSpec& spec)
      : CpuKernel(spec), operation_(operation) {}

 private:
  void drop(const Pass& pass, const float* from, float* to) const {
    const std::size_t size = spec().input.size();
    const float scale = 1 / (1 - operation_.rate);
    parallel_for_each(pass.live, [&](std::size_t sample) {
      Random random(derive_seed(pass.sample_seeds[sample], operation_.salt));
      for (std::size_t i = sample * size; i < (sample + 1) * size; ++i) {
        to[i] = from[i] * scale * static_cast<float>(random.uniform() >= operation_.rate);
      }
    });
  }

  void run_forward(const Launch& launch) override {
    if (launch.pass.training) {
      drop(launch.pass, launch.input, launch.output);
    } else {
      std::copy_n(launch.input, launch.input_count, launch.output);
    }
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    drop(launch.pass, launch.output_gradient, launch.input_gradient);
  }

  Dropout operation_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const Dropout& operation, const KernelSpec& spec) {
  return std::make_unique<DropoutKernel>(operation, spec);
}

}  // namespace paceline::cpu
