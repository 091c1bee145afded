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
    for_each_part(launch.output_count, kSmallestPart, [&](Part part) {
      weighted_sum(std::array{Term{launch.input + part.begin}, Term{launch.addend + part.begin}},
                   {launch.output + part.begin, part.size()});
    });
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    for_each_part(launch.output_count, kSmallestPart, [&](Part part) {
      std::copy_n(launch.output_gradient + part.begin, part.size(),
                  launch.input_gradient + part.begin);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const Add& /*operation*/, const KernelSpec& spec) {
  return std::make_unique<AddKernel>(spec);
}

}  // namespace paceline::cpu
