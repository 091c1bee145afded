// Copies what each window sees into the rows of a matrix, and multiplies that by the weights.

#include <algorithm>

#include "worker/device/cpu/linear_kernel.h"
#include "worker/device/cpu/matrix.h"
#include "worker/device/cpu/patches.h"

namespace paceline::cpu {
namespace {

class PatchConvolution final : public LinearKernel {
 public:
  PatchConvolution(const KernelSpec& spec, const Window& window)
      : LinearKernel(spec), patches_{spec.input, spec.output, window} {}

 private:
  // Takes as few samples at a time as give each thread a matrix that is worth multiplying.
  template <typename Work>
  void for_each_block(const Launch& launch, const Work& work) const {
    constexpr std::size_t kEnoughRows = 768;
    const std::size_t live = launch.pass.live;
    const std::size_t step = (kEnoughRows + patches_.rows() - 1) / patches_.rows() * thread_count();
    for (std::size_t i = 0; i * step < live; ++i)
      work(Subrange{i, i * step, std::min(live, (i + 1) * step)});
  }

  std::size_t sample_floats() const { return patches_.rows() * patches_.columns(); }

  Matrix gather(const Launch& launch, Subrange samples) const {
    float* matrix = launch.workspace.activation.floats(samples.size() * sample_floats());
    parallel_for_each(samples.size(), [&](std::size_t i) {
      patches_.gather(launch.input + (samples.begin + i) * spec().input.size(),
                      matrix + i * sample_floats());
    });
    return {matrix, samples.size() * patches_.rows(), patches_.columns()};
  }

  Matrix weights(const Launch& launch) const {
    return {launch.parameters.weight, static_cast<std::size_t>(spec().output.channels),
            patches_.columns()};
  }

  Matrix output_gradient(const Launch& launch, Subrange samples) const {
    return {launch.output_gradient + samples.begin * spec().output.size(),
            samples.size() * patches_.rows(), static_cast<std::size_t>(spec().output.channels)};
  }

  void compute_output(const Launch& launch) override {
    for_each_block(launch, [&](Subrange samples) {
      multiply(gather(launch, samples), weights(launch).transpose(),
               launch.output + samples.begin * spec().output.size());
    });
  }

  void compute_weight_gradient(const Launch& launch) override {
    for_each_block(launch, [&](Subrange samples) {
      multiply(output_gradient(launch, samples).transpose(), gather(launch, samples),
               launch.gradients.weight, /*accumulates=*/samples.index > 0);
    });
  }

  void compute_input_gradient(const Launch& launch) override {
    for_each_block(launch, [&](Subrange samples) {
      float* matrix = launch.workspace.activation.floats(samples.size() * sample_floats());
      multiply(output_gradient(launch, samples), weights(launch), matrix);
      parallel_for_each(samples.size(), [&](std::size_t i) {
        float* image = launch.input_gradient + (samples.begin + i) * spec().input.size();
        if (!spec().accumulates) std::fill_n(image, spec().input.size(), 0.0F);
        patches_.scatter(matrix + i * sample_floats(), image);
      });
    });
  }

  Patches patches_;
};

}  // namespace

std::unique_ptr<Kernel> make_patch_convolution(const KernelSpec& spec, const Window& window) {
  return std::make_unique<PatchConvolution>(spec, window);
}

}  // namespace paceline::cpu
