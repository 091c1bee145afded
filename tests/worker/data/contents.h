#pragma once

#include <vector>

#include "tests/worker/data/sample_files.h"
#include "worker/data/dataset/dataset.h"

namespace paceline::test {

inline std::vector<int> labels_of(const Dataset& dataset) {
  std::vector<int> labels;
  for (std::uint64_t i = 0; i < dataset.size(); ++i) labels.push_back(dataset.label(i));
  return labels;
}

inline Bytes image_of(const Dataset& dataset, std::uint64_t sample) {
  Bytes buffer;
  const auto image = dataset.read(sample, buffer);
  return {image.begin(), image.end()};
}

}  // namespace paceline::test
