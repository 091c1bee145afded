#pragma once

// Softmax, cross-entropy and the metrics, always computed in float32.

#include <cfloat>

#include "worker/device/cuda/kernels/grid.h"
#include "worker/device/operations.h"

namespace paceline::cuda::kernels {

// The threads that share one sample's classes.
inline constexpr Index kLossShares = 32;

struct LossShare {
  float largest;
  float sum;    // of exp(logit - largest)
  Index ahead;  // classes that beat the label
};

struct SampleLoss {
  float log_sum;  // of the exponentials
  float loss;
  Index ahead;
};

struct Logits {
  const void* values = nullptr;
  const std::int32_t* labels = nullptr;
  Index classes = 1;

  // NaN for a label that is no class, which makes the loss say so.
  template <typename T>
  PACELINE_HOST_DEVICE float of_label(Index sample) const {
    const auto label = static_cast<Index>(labels[sample]);
    return label < classes ? read<T>(values, sample * classes + label) : NAN;
  }
};

// kLossShares threads for each sample.
struct LossShares {
  Grid grid;
  Logits logits;
  LossShare* shares = nullptr;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const Index sample = i / kLossShares;
    const Index row = sample * logits.classes;
    const auto label = static_cast<Index>(logits.labels[sample]);
    const float wanted = logits.of_label<T>(sample);
    LossShare share{-FLT_MAX, 0, 0};
    for (Index c = i % kLossShares; c < logits.classes; c += kLossShares) {
      const float logit = read<T>(logits.values, row + c);
      share.largest = fmaxf(share.largest, logit);
      // A NaN on either side counts against the label.
      const bool behind = c < label ? logit < wanted : logit <= wanted;
      if (!behind) ++share.ahead;
    }
    for (Index c = i % kLossShares; c < logits.classes; c += kLossShares) {
      share.sum += expf(read<T>(logits.values, row + c) - share.largest);
    }
    shares[i] = share;
  }
};

// A thread for each sample.
struct SampleLosses {
  Grid grid;
  Logits logits;
  const LossShare* shares = nullptr;
  SampleLoss* samples = nullptr;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index sample) const {
    const LossShare* own = shares + std::size_t{sample} * kLossShares;
    float largest = -FLT_MAX;
    for (Index i = 0; i < kLossShares; ++i) largest = fmaxf(largest, own[i].largest);
    float sum = 0;
    Index ahead = 0;
    for (Index i = 0; i < kLossShares; ++i) {
      sum += own[i].sum * expf(own[i].largest - largest);
      ahead += own[i].ahead;
    }
    const float log_sum = largest + logf(sum);
    samples[sample] = {log_sum, log_sum - logits.of_label<T>(sample), ahead};
  }
};

struct LossTotals {
  Index threads = 1;
  const SampleLoss* samples = nullptr;
  Index live = 0;
  Index top_k = 0;
  BatchMetrics* metrics = nullptr;

  PACELINE_HOST_DEVICE void run(Index /*thread*/) const {
    BatchMetrics totals;
    PACELINE_UNROLL_8
    for (Index i = 0; i < live; ++i) {
      totals.loss += samples[i].loss;
      if (samples[i].ahead < 1) ++totals.top_1;
      if (samples[i].ahead < top_k) ++totals.top_k;
    }
    *metrics = totals;
  }
};

// A thread for each logit.
struct LossGradient {
  Grid grid;
  Logits logits;
  const SampleLoss* samples = nullptr;
  float smoothing = 0;
  float scale = 1;
  void* gradient = nullptr;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index i) const {
    const Index sample = i / logits.classes;
    const bool is_label = i % logits.classes == static_cast<Index>(logits.labels[sample]);
    const float target =
        smoothing / static_cast<float>(logits.classes) + (is_label ? 1 - smoothing : 0);
    const float probability = expf(read<T>(logits.values, i) - samples[sample].log_sum);
    write<T>(gradient, i, (probability - target) * scale);
  }
};

}  // namespace paceline::cuda::kernels
