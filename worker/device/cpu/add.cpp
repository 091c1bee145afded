#include <algorithm>
#include <array>

#include "common/tensor/update_kernels.h"
#include "worker/device/cpu/cpu_kernel.h"
#include "worker/device/cpu/parallel.h"

namespace paceline::cpu {
namespace {

constexpr std::size_t kSmallestPart = 4096;

class AddKernel final : public CpuKernel {
 public:
  using CpuKernel::CpuKernel;

 private:
  void run_forward(const Launch& launch) override {
    parallel_for(launch.output_count, kSmallestPart, [&](Subrange range) {
      weighted_sum(std::array{Term{launch.input + range.begin}, Term{launch.addend + range.begin}},
                   {launch.output + range.begin, range.size()});
    });
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    parallel_for(launch.output_count, kSmallestPart, [&](Subrange range) {
      std::copy_n(launch.output_gradient + range.begin, range.size(),
                  launch.input_gradient + range.begin);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const Add& /*operation*/, const KernelSpec& spec) {
  return std::make_unique<AddKernel>(spec);
}

}  // namespace paceline::cpu
