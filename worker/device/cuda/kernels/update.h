#pragma once

// Stream::update, for many arrays in one launch: a kernel that checks the gradients, and one that
// applies them and writes the outputs.

#include <cfloat>

#include "worker/device/cuda/kernels/grid.h"
#include "worker/device/device.h"

namespace paceline::cuda::kernels {

// The arrays of one launch. Those that have 16 bits hold the grid's type.
struct UpdateList {
  // A kernel's arguments may take 4 KiB.
  static constexpr int kMostArrays = 30;
  // A thread takes this many elements, so that enough reads are in flight without any alignment.
  static constexpr Index kDepth = 4;

  WeightUpdate arrays[kMostArrays] = {};
  Index first_thread[kMostArrays + 1] = {};  // of each array, and then the end
  int count = 0;

  // In whole warps, whose threads then read the same arguments.
  static constexpr Index threads_for(std::size_t elements) {
    constexpr Index kWarp = 32;
    return static_cast<Index>((elements + std::size_t{kDepth} * kWarp - 1) / kDepth / kWarp *
                              kWarp);
  }

  // A thread's elements are first, first + stride and so on.
  struct Share {
    int array;
    Index first;
    Index stride;
  };

  PACELINE_HOST_DEVICE Share share_of(Index thread) const {
    int array = 0;
    while (thread >= first_thread[array + 1]) ++array;
    return {array, thread - first_thread[array], first_thread[array + 1] - first_thread[array]};
  }
};

template <typename T>
PACELINE_HOST_DEVICE float scaled_gradient(const WeightUpdate& update, Index i) {
  const bool wide = update.gradient_type == DType::kFloat32;
  return (wide ? read<float>(update.gradient, i) : read<T>(update.gradient, i)) * update.factor;
}

struct CheckGradients {
  Grid grid;
  UpdateList list;

  template <typename T>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    const UpdateList::Share share = list.share_of(thread);
    const WeightUpdate& update = list.arrays[share.array];
    if (update.nonfinite == nullptr) return;
    float gradients[UpdateList::kDepth];
    PACELINE_UNROLL
    for (Index k = 0; k < UpdateList::kDepth; ++k) {
      const Index i = share.first + k * share.stride;
      gradients[k] = i < update.count ? scaled_gradient<T>(update, i) : 0;
    }
    PACELINE_UNROLL
    for (const float gradient : gradients) {
      const bool finite = fabsf(gradient) <= FLT_MAX;
      if (!finite) *update.nonfinite = 1;
    }
  }
};

struct Update {
  Grid grid;
  UpdateList list;

  struct Element {
    float weight, gradient, first_moment, second_moment;
  };

  // All reads come before any write, which the compiler could not move them past.
  template <typename T>
  PACELINE_HOST_DEVICE void run(Index thread) const {
    const UpdateList::Share share = list.share_of(thread);
    const WeightUpdate& update = list.arrays[share.array];
    const bool skipped = update.nonfinite != nullptr && *update.nonfinite != 0;
    Element elements[UpdateList::kDepth] = {};
    PACELINE_UNROLL
    for (Index k = 0; k < UpdateList::kDepth; ++k) {
      const Index i = share.first + k * share.stride;
      if (i >= update.count) continue;
      elements[k] = {update.weights[i], scaled_gradient<T>(update, i) * update.clip,
                     update.first_moment != nullptr ? update.first_moment[i] : 0,
                     update.second_moment != nullptr ? update.second_moment[i] : 0};
    }
    PACELINE_UNROLL
    for (Index k = 0; k < UpdateList::kDepth; ++k) {
      const Index i = share.first + k * share.stride;
      if (i >= update.count) continue;
      Element& element = elements[k];
      if (!skipped) {
        update.weights[i] = element.weight = updated(update.step, element);
        if (update.first_moment != nullptr) update.first_moment[i] = element.first_moment;
        if (update.second_moment != nullptr) update.second_moment[i] = element.second_moment;
      }
      if (update.output == nullptr) continue;
      if (update.output_type == DType::kFloat32) {
        write<float>(update.output, i, element.weight);
      } else {
        write<T>(update.output, i, element.weight);
      }
    }
  }

  // Returns the new weight, and advances the moments.
  PACELINE_HOST_DEVICE static float updated(const UpdateStep& step, Element& element) {
    const Optimizer& o = step.optimizer;
    const float w = element.weight;
    const float g = element.gradient;
    float& m = element.first_moment;
    switch (o.rule) {
      case UpdateRule::kSgd:
        return o.momentum == 0 ? plain_sgd_rule(o, w, g) : sgd_rule(o, w, g, m);
      case UpdateRule::kNag:
        return o.momentum == 0 ? plain_sgd_rule(o, w, g) : nag_rule(o, w, g, m);
      case UpdateRule::kAdam:
      case UpdateRule::kTorchAdam:
        return adam_rule(step, w, g, m, element.second_moment);
      case UpdateRule::kAdamW:
        return adamw_rule(step, w, g, m, element.second_moment);
      case UpdateRule::kRunningAverage:
        return running_average_rule(o, w, g);
      case UpdateRule::kAssign:
      case UpdateRule::kOuterStep:
        break;
    }
    return g;
  }
};

static_assert(sizeof(Update) + sizeof(Index) <= 4096);

}  // namespace paceline::cuda::kernels
