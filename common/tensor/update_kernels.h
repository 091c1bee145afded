#pragma once

// Vectorised arithmetic on host memory. Results depend neither on the instruction set nor on how
// an array is cut into pieces.

#include <span>

#include "common/tensor/squares.h"
#include "common/tensor/update_rule.h"

namespace paceline {

struct Term {
  const float* values = nullptr;
  float factor = 1;
};

// total = the sum of factor * values, added in the order given. `terms` is not empty, and `total`
// may be any term's array. Returns whether all of the total is finite.
bool weighted_sum(std::span<const Term> terms, std::span<float> total);

bool all_finite(std::span<const float> values);

// Both are of one block; see squares.h.
void partial_squares(std::span<const float> block, std::span<double, kPartialSquares> partials);
double sum_of_squares(std::span<const float> block);

void apply_update(const UpdateStep& step, const UpdateArrays& arrays);

// Writes where the weights would be after `updates` more updates, if only the momentum of `step`'s
// rule moved them. The rule keeps state, and `arrays` stay as they are.
void extrapolate_weights(const UpdateStep& step, const UpdateArrays& arrays, double updates,
                         std::span<float> weights);

// Copies past the cache, for a destination that this core will not read.
void copy_streaming(std::span<const float> from, float* to);

}  // namespace paceline
