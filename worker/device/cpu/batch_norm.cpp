// Batch norm, the residual addition and ReLU together: two passes over memory in each direction.

#include <algorithm>
#include <cmath>
#include <vector>

#include "worker/device/cpu/channel_arrays.h"
#include "worker/device/cpu/channel_loops.h"
#include "worker/device/cpu/cpu_kernel.h"

namespace paceline::cpu {
namespace {

class BatchNormKernel final : public CpuKernel {
 public:
  BatchNormKernel(const BatchNorm& operation, const KernelSpec& spec)
      : CpuKernel(spec), operation_(operation), channels_(spec.input.channels) {}

 private:
  double pixels(const Launch& launch) const {
    return static_cast<double>(launch.input_count) / static_cast<double>(channels_);
  }

  double inverse_deviation(std::size_t c) const {
    return 1 / std::sqrt(variance_[c] + operation_.epsilon);
  }

  ReluMask mask() const {
    if (!operation_.relu) return ReluMask::kNone;
    return operation_.adds ? ReluMask::kFromOutput : ReluMask::kFromInput;
  }

  // Calls `loop` on each thread's rows, with that thread's share of the cleared sums.
  template <typename Loop>
  void gather(const Launch& launch, const Loop& loop) {
    first_.clear();
    second_.clear();
    parallel_for(launch.input_count, width_, [&](Subrange range) {
      loop(Rows{range.begin, range.end, width_}, SumRows{first_.row(range), second_.row(range)});
    });
  }

  // The sums are doubles, so one pass loses nothing to cancellation that float32 could show.
  void measure_batch(const Launch& launch) {
    gather(launch, [&](Rows rows, SumRows sums) { sum_moments(rows, launch.input, sums); });
    for (std::size_t c = 0; c < channels_; ++c) {
      const double mean = first_.total(c) / pixels(launch);
      mean_.set(c, mean);
      variance_[c] = std::max(second_.total(c) / pixels(launch) - mean * mean, 0.0);
    }
  }

  void run_forward(const Launch& launch) override {
    const ParameterPointers& parameters = launch.parameters;
    if (launch.pass.training) measure_batch(launch);
    for (std::size_t c = 0; c < channels_; ++c) {
      if (!launch.pass.training) {
        mean_.set(c, parameters.mean[c]);
        variance_[c] = parameters.variance[c];
      }
      scale_.set(c, (operation_.fixed_scale ? 1 : parameters.weight[c]) * inverse_deviation(c));
      shift_.set(c, parameters.bias[c] - double{mean_[c]} * scale_[c]);
    }
    const NormForward norm{.input = launch.input,
                           .addend = launch.addend,
                           .output = launch.output,
                           .affine = {scale_.row(), shift_.row()},
                           .relu = operation_.relu};
    parallel_for(launch.input_count, width_, [&](Subrange range) {
      apply_norm({range.begin, range.end, width_}, norm);
    });
  }

  void run_backward(const Launch& launch) override {
    const NormBackward norm{.input = launch.input,
                            .output = launch.output,
                            .output_gradient = launch.output_gradient,
                            .affine = {scale_.row(), shift_.row()},
                            .mean = mean_.row(),
                            .mask = mask()};
    gather(launch, [&](Rows rows, SumRows sums) { sum_norm_gradients(rows, norm, sums); });

    const ParameterPointers& gradients = launch.gradients;
    const double n = pixels(launch);
    // A single value has no unbiased variance; its biased one is zero.
    const double unbias = n > 1 ? n / (n - 1) : 1;
    for (std::size_t c = 0; c < channels_; ++c) {
      const double bias_gradient = first_.total(c);
      const double weight_gradient = second_.total(c) * inverse_deviation(c);
      gradients.bias[c] = static_cast<float>(bias_gradient);
      gradients.weight[c] = operation_.fixed_scale ? 0 : static_cast<float>(weight_gradient);
      gradients.mean[c] = mean_[c] * launch.pass.statistics_scale;
      gradients.variance[c] =
          static_cast<float>(variance_[c] * unbias * launch.pass.statistics_scale);
      slope_.set(c, -scale_[c] * weight_gradient * inverse_deviation(c) / n);
      offset_.set(c, -scale_[c] * bias_gradient / n);
    }

    if (launch.input_gradient == nullptr) return;
    parallel_for(launch.input_count, width_, [&](Subrange range) {
      norm_input_gradient({range.begin, range.end, width_}, norm, {slope_.row(), offset_.row()},
                          spec().accumulates, launch.input_gradient);
    });
  }

  BatchNorm operation_;
  std::size_t channels_;
  std::size_t width_ = row_width(channels_);
  ChannelSums first_{channels_};
  ChannelSums second_{channels_};

  // Kept from forward for backward.
  ChannelValues mean_{channels_};
  std::vector<double> variance_ = std::vector<double>(channels_);  // biased
  ChannelValues scale_{channels_};
  ChannelValues shift_{channels_};

  // The part of the input's gradient that comes through the batch's statistics.
  ChannelValues slope_{channels_};
  ChannelValues offset_{channels_};
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const BatchNorm& operation, const KernelSpec& spec) {
  return std::make_unique<BatchNormKernel>(operation, spec);
}

}  // namespace paceline::cpu
