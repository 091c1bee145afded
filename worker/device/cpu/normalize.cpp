#include "common/base/error.h"
#include "worker/device/cpu/channel_arrays.h"
#include "worker/device/cpu/channel_loops.h"
#include "worker/device/cpu/cpu_kernel.h"

namespace paceline::cpu {
namespace {

class NormalizeKernel final : public CpuKernel {
 public:
  explicit NormalizeKernel(const KernelSpec& spec)
      : CpuKernel(spec), channels_(spec.output.channels), scale_(channels_), shift_(channels_) {
    invariant(spec.mean.size() == channels_ && spec.deviation.size() == channels_,
              "each channel needs a mean and a deviation");
    for (std::size_t c = 0; c < channels_; ++c) {
      scale_.set(c, 1.0 / spec.deviation[c]);
      shift_.set(c, -double{spec.mean[c]} / spec.deviation[c]);
    }
  }

 private:
  void run_forward(const Launch& launch) override {
    const std::size_t width = row_width(channels_);
    parallel_for(launch.output_count, width, [&](Subrange range) {
      normalize_pixels({range.begin, range.end, width}, launch.pass.images,
                       {scale_.row(), shift_.row()}, launch.output);
    });
  }

  // Images have no gradient.
  void run_backward(const Launch& /*launch*/) override {}

  std::size_t channels_;
  ChannelValues scale_;
  ChannelValues shift_;
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const Normalize& /*operation*/, const KernelSpec& spec) {
  return std::make_unique<NormalizeKernel>(spec);
}

}  // namespace paceline::cpu
