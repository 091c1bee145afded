#pragma once

#include <algorithm>
#include <cstdint>

#include "common/base/error.h"

namespace paceline {

// The factor on the loss that keeps float16 gradients from vanishing. It halves after a step that
// overflowed, and doubles after many that did not. Workers that see the same steps agree on it.
class LossScale {
 public:
  static constexpr float kUsual = 0x1p16F;
  static constexpr float kLargest = 0x1p24F;
  static constexpr int kStepsToGrow = 2000;

  explicit LossScale(float initial, int clean_steps = 0)
      : value_(initial), clean_steps_(clean_steps) {}

  float value() const { return value_; }
  int clean_steps() const { return clean_steps_; }  // since it last changed

  // Throws Error if gradients overflow with no scale left to take away.
  void after_step(bool overflowed) {
    if (!overflowed) {
      if (++clean_steps_ < kStepsToGrow) return;
      value_ = std::min(value_ * 2, kLargest);
    } else if (value_ > 1) {
      value_ = std::max(value_ / 2, 1.0F);
    } else {
      fail(
          "gradients are not finite even without loss scaling, so training has diverged.\nLower "
          "--lr, or use --dtype bfloat16 or float32.");
    }
    clean_steps_ = 0;
  }

 private:
  float value_;
  int clean_steps_;
};

}  // namespace paceline
