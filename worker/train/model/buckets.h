#pragma once

#include <cstddef>
#include <vector>

#include "worker/nn/graph.h"

namespace paceline {

// The parameters of neighbouring layers, which are reduced and broadcast between devices as one.
// They leave when backward has passed `first_layer`, and forward waits for them before it.
struct Bucket {
  std::size_t first_layer = 0;
  std::size_t first_parameter = 0;
  std::size_t end_parameter = 0;
};

// In forward order. Only small layers share a bucket, so that none waits long for another's bytes.
inline std::vector<Bucket> plan_buckets(const Graph& graph) {
  constexpr std::size_t kSharedElements = std::size_t{1} << 16;
  const std::vector<Parameter>& parameters = graph.parameters();
  std::vector<Bucket> buckets;
  std::size_t filled = 0;
  for (std::size_t begin = 0, end = 0; begin < parameters.size(); begin = end) {
    const std::size_t layer = parameters[begin].layer;
    std::size_t size = 0;
    for (; end < parameters.size() && parameters[end].layer == layer; ++end) {
      size += parameters[end].count;
    }
    // Batch norm's few values ride with the layer before, however large.
    if (buckets.empty() || (filled + size > kSharedElements && size > kSharedElements / 8)) {
      buckets.push_back({layer, begin, begin});
      filled = 0;
    }
    buckets.back().end_parameter = end;
    filled += size;
  }
  return buckets;
}

}  // namespace paceline
