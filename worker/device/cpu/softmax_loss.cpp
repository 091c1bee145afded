#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "worker/device/cpu/cpu_kernel.h"

namespace paceline::cpu {
namespace {

double log_sum_exp(std::span<const float> logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

// How many classes are ahead of `label`. A NaN on either side counts against it.
int rank_of(std::span<const float> logits, std::size_t label) {
  int ahead = 0;
  for (std::size_t c = 0; c < logits.size(); ++c) {
    const bool behind = c < label ? logits[c] < logits[label] : logits[c] <= logits[label];
    if (!behind) ++ahead;
  }
  return ahead;
}

class SoftmaxLossKernel final : public CpuKernel {
 public:
  explicit SoftmaxLossKernel(const KernelSpec& spec)
      : CpuKernel(spec), classes_(spec.input.size()), log_sums_(spec.batch) {}

 private:
  void run_forward(const Launch& launch) override {
    BatchMetrics metrics;
    for (int sample = 0; sample < launch.pass.live; ++sample) {
      const std::span logits(launch.input + sample * classes_, classes_);
      const std::int32_t label = launch.pass.labels[sample];
      if (label < 0 || static_cast<std::size_t>(label) >= classes_) {
        fail("label {} is outside the network's classes, 0 to {}", label, classes_ - 1);
      }
      log_sums_[sample] = log_sum_exp(logits);
      metrics.loss += log_sums_[sample] - logits[label];
      const int rank = rank_of(logits, label);
      if (rank < 1) ++metrics.top_1;
      if (rank < spec().top_k) ++metrics.top_k;
    }
    *launch.pass.metrics = metrics;
  }

  void run_backward(const Launch& launch) override {
    if (launch.input_gradient == nullptr) return;
    const double smoothing = spec().label_smoothing;
    const double floor = smoothing / static_cast<double>(classes_);
    for (int sample = 0; sample < launch.pass.live; ++sample) {
      const auto label = static_cast<std::size_t>(launch.pass.labels[sample]);
      for (std::size_t c = 0; c < classes_; ++c) {
        const std::size_t i = sample * classes_ + c;
        const double target = c == label ? floor + 1 - smoothing : floor;
        const double probability = std::exp(launch.input[i] - log_sums_[sample]);
        launch.input_gradient[i] =
            static_cast<float>((probability - target) * launch.pass.gradient_scale);
      }
    }
  }

  std::size_t classes_;
  std::vector<double> log_sums_;  // of each sample, kept from forward for backward
};

}  // namespace

std::unique_ptr<Kernel> make_kernel(const SoftmaxLoss& /*operation*/, const KernelSpec& spec) {
  return std::make_unique<SoftmaxLossKernel>(spec);
}

}  // namespace paceline::cpu
