#pragma once

#include <algorithm>
#include <cstddef>

namespace paceline::cuda {

// Which plans of one convolution may have the workspace that they want. The usual limit rises for
// cuDNN's first choice: on an A100, every plan that uses TF32 wants a copy of its arrays.
class WorkspaceLimit {
 public:
  // No plan gets more than `ceiling`.
  explicit WorkspaceLimit(std::size_t card_bytes, std::size_t ceiling = ~std::size_t{0})
      : usual_(std::min({std::size_t{1} << 30, card_bytes / 16, ceiling})),
        limit_(std::min(card_bytes / 12, ceiling)) {}

  // Plans come in cuDNN's order.
  bool admits(std::size_t bytes) {
    if (bytes > limit_) return false;
    if (!settled_) limit_ = std::max(usual_, bytes);
    settled_ = true;
    return true;
  }

  // What is reserved at least, since a short batch may need another engine.
  std::size_t spare() const { return usual_ / 16; }

 private:
  std::size_t usual_;
  std::size_t limit_;
  bool settled_ = false;
};

}  // namespace paceline::cuda
