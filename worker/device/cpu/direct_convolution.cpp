#include <array>

#include "common/tensor/update_kernels.h"
#include "worker/device/cpu/linear_kernel.h"
#include "worker/device/cpu/onednn.h"

namespace paceline::cpu {
namespace {

class DirectConvolution final : public LinearKernel {
 public:
  DirectConvolution(const Window& window, const KernelSpec& spec)
      : LinearKernel(spec),
        forward_(on_demand(convolution_forward, window)),
        weight_gradient_(on_demand(convolution_weight_gradient, window)),
        input_gradient_(on_demand(convolution_input_gradient, window)) {}

 private:
  ByLiveCount<Primitive> on_demand(Primitive (*make)(const Problem&, const Window&),
                                   const Window& window) const {
    return ByLiveCount<Primitive>([=, this](int live) {
      return make({live, spec().input, spec().output}, window);
    });
  }

  void compute_output(const Launch& launch) override {
    forward_[launch.pass.live](
        {.input = launch.input, .output = launch.output, .weights = launch.parameters.weight},
        launch.workspace);
  }

  void compute_weight_gradient(const Launch& launch) override {
    weight_gradient_[launch.pass.live]({.input = launch.input,
                                        .output_gradient = launch.output_gradient,
                                        .weight_gradient = launch.gradients.weight},
                                       launch.workspace);
  }

  void compute_input_gradient(const Launch& launch) override {
    float* total = launch.input_gradient;
    float* own =
        spec().accumulates ? launch.workspace.activation.floats(launch.input_count) : total;
    input_gradient_[launch.pass.live]({.weights = launch.parameters.weight,
                                       .output_gradient = launch.output_gradient,
                                       .input_gradient = own},
                                      launch.workspace);
    if (own == total) return;
    parallel_for(launch.input_count, spec().input.channels, [&](Subrange range) {
      weighted_sum(std::array{Term{total + range.begin}, Term{own + range.begin}},
                   {total + range.begin, range.size()});
    });
  }

  ByLiveCount<Primitive> forward_;
  ByLiveCount<Primitive> weight_gradient_;
  ByLiveCount<Primitive> input_gradient_;
};

}  // namespace

std::unique_ptr<Kernel> make_direct_convolution(const KernelSpec& spec, const Window& window) {
  return std::make_unique<DirectConvolution>(window, spec);
}

}  // namespace paceline::cpu
