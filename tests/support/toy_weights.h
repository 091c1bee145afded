#pragma once

// A model for tests of local steps.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/base/random.h"
#include "worker/kvstore/local/local_options.h"
#include "worker/kvstore/local/own_weights.h"

namespace paceline::test {

using ToyValues = std::vector<std::vector<float>>;

// Named "key0", "key1" and so on. The second is averaged.
inline std::vector<LocalTensor> toy_tensors(const std::vector<std::uint64_t>& sizes) {
  std::vector<LocalTensor> tensors;
  for (const std::uint64_t size : sizes) {
    tensors.push_back(
        {"key" + std::to_string(tensors.size()), {.shape = {size}}, tensors.size() == 1});
  }
  return tensors;
}

// Each step moves the weights a part of the way to targets of the worker's own, which lie within
// 0.1 of `toy_target`. The second tensor is like a variance, which falls towards zero.
inline float toy_target(std::size_t tensor, std::size_t element) {
  return tensor == 1 ? 0 : static_cast<float>((element * 7 + tensor) % 13) / 4 - 1.5F;
}

struct ToyWeights : OwnWeights {
  ToyWeights(const std::vector<std::uint64_t>& sizes, std::uint64_t seed) {
    Random random(seed);
    for (const std::uint64_t size : sizes) {
      for (float& value : values.emplace_back(size)) value = 1 + random.below(1000) / 1000.0F;
    }
  }

  void step(int worker) {
    const float bias = 0.05F * static_cast<float>(worker % 5 - 2);
    for (std::size_t tensor = 0; tensor < values.size(); ++tensor) {
      const float rate = tensor == 1 ? 0.9F / static_cast<float>(1 + worker) : 0.05F;
      for (std::size_t i = 0; i < values[tensor].size(); ++i) {
        float& value = values[tensor][i];
        value += rate * (toy_target(tensor, i) + (tensor == 1 ? 0 : bias) - value);
      }
    }
  }

  std::span<float> own(const WeightsPiece& piece) {
    return std::span(values.at(piece.tensor)).subspan(piece.offset, piece.values.size());
  }

  void read(std::span<const WeightsPiece> pieces) override {
    for (const WeightsPiece& piece : pieces) std::ranges::copy(own(piece), piece.values.begin());
  }

  void merge(std::span<const WeightsPiece> pieces) override {
    for (const WeightsPiece& piece : pieces) merge_into(own(piece), piece);
  }

  ToyValues values;
};

inline double largest_difference(const ToyValues& a, const ToyValues& b) {
  double largest = 0;
  for (std::size_t tensor = 0; tensor < a.size(); ++tensor) {
    for (std::size_t i = 0; i < a[tensor].size(); ++i) {
      const double difference = std::abs(double{a[tensor][i]} - b.at(tensor).at(i));
      largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
    }
  }
  return largest;
}

inline double distance_from_targets(const ToyValues& values) {
  ToyValues targets = values;
  for (std::size_t tensor = 0; tensor < values.size(); ++tensor) {
    for (std::size_t i = 0; i < values[tensor].size(); ++i)
      targets[tensor][i] = toy_target(tensor, i);
  }
  return largest_difference(values, targets);
}

}  // namespace paceline::test
