#include "worker/kvstore/local/own_weights.h"

#include <algorithm>
#include <array>

#include "common/tensor/update_kernels.h"

namespace paceline {

void merge_into(std::span<float> own, const WeightsPiece& piece) {
  if (piece.keep == 0) {
    std::ranges::copy(piece.values, own.begin());
  } else {
    weighted_sum(std::array{Term{own.data(), piece.keep}, Term{piece.values.data(), 1}}, own);
  }
}

}  // namespace paceline
