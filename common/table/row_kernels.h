#pragma once

// Vectorised arithmetic on rows that lie anywhere in memory. A row's result depends neither on the
// instruction set nor on the other rows.

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/table/row_optimizer.h"

namespace paceline {

// The scalars of one update. As in PyTorch, they are worked out as doubles and then rounded once.
struct RowStep {
  RowRule rule = RowRule::kAssign;
  bool has_momentum = false;
  float rate = 0;  // with its decay, or Adam's bias corrections
  float rescale = 1;
  float weight_decay = 0;
  float momentum = 0;
  float first_gain = 0;   // 1 - beta1
  float second_gain = 0;  // 1 - beta2
  float epsilon = 0;
};

// `number` counts the table's updates since its state began, from 1.
RowStep prepare_row_step(const RowOptimizer& optimizer, std::uint64_t number);

// Each of `rows` has its values and then its arrays of state, or is null and is passed over.
// `gradients` has `width` values for each.
void update_rows(const RowStep& step, std::span<float* const> rows,
                 std::span<const float> gradients, std::size_t width);

// Adds weight * row i of `rows` to row positions[i] of `sums`, in the order given.
void add_rows(std::span<const float> rows, float weight, std::span<const std::int64_t> positions,
              std::size_t width, std::span<float> sums);

}  // namespace paceline
