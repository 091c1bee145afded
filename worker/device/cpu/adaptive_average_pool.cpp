// oneDNN's pooling has windows of one size only, and these may differ from output to output.

#include <algorithm>

#include "worker/device/cpu/cpu_kernel.h"
#include "worker/device/cpu/parallel.h"

namespace paceline::cpu {
namespace {

Subrange window(std::size_t index, std::size_t outputs, std::size_t inputs) {
  return {index, index * inputs / outputs, ((index + 1) * inputs + outputs - 1) / outputs};
}

void add_scaled(const float* from, float factor, float* to, std::size_t count) {
  for (std::size_t c = 0; c < count; ++c) to[c] += factor * from[c];
}

class AdaptiveAveragePoolKernel final : public CpuKernel {
 public:
  using CpuKernel::CpuKernel;

 private:
  // Calls `visit` with the offsets of each input pixel and each output pixel that it is part of,
  // and its share in that pixel.
  template <typename Visit>
  void for_each_link(std::size_t sample, const Visit& visit) const {
    const ImageShape in = spec().input;
    const ImageShape out = spec().output;
    std::size_t output = sample * out.size();
    for (int row = 0; row < out.height; ++row) {
      const Subrange rows = window(row, out.height, in.height);
      for (int column = 0; column < out.width; ++column, output += out.channels) {
        const Subrange columns = window(column, out.width, in.width);
        const float share = 1.0F / static_cast<float>(rows.size() * columns.size());
        for (std::size_t y = rows.begin; y < rows.end; ++y) {
          for (std::size_t x = columns.begin; x < columns.end; ++x) {
            visit(sample * in.size() + (y * in.width + x) * in.channels, output, share);
          }
        }
      }
    }
  }

  void run_forward(const Launch& launch) override {
    const ImageShape out = spec().output;
    parallel_for_each(launch.pass.live, [&](std::size_t sample) {
      std::fill_n(launch.output + sample * out.size(), out.size(), 0.0F);
      for_each_link(sample, [&](std::size_t input, std::size_t output, float share) {
        add_scaled(launch.input + input, share, launch.output + output, out.channels);
      });
    });
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    const ImageShape in = spec().input;
    parallel_for_each(launch.pass.live, [&](std::size_t sample) {
      std::fill_n(launch.input_gradient + sample * in.size(), in.size(), 0.0F);
      for_each_link(sample, [&](std::size_t input, std::size_t output, float share) {
        add_scaled(launch.output_gradient + output, share, launch.input_gradient + input,
                   in.channels);
      });
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const AdaptiveAveragePool& /*operation*/,
                                    const KernelSpec& spec) {
  return std::make_unique<AdaptiveAveragePoolKernel>(spec);
}

}  // namespace paceline::cpu
