#pragma once

#include <cstddef>
#include <span>

#include "common/base/random.h"

namespace paceline {

// Fills a row-major matrix with random values whose rows, or whose columns if those are fewer, are
// orthogonal and of length `gain`.
void fill_orthogonal(std::span<float> matrix, std::size_t rows, float gain, Random& random);

}  // namespace paceline
