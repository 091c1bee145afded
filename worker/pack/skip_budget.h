#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// How many images a packing may leave out. By default that is fewer than a training run may, since
// nothing in the packed file tells that they are gone.
class SkipBudget {
 public:
  // `class_names` may be none, and outlives it. A `limit` replaces all default ones.
  SkipBudget(const Dataset& data, const std::vector<std::string>& class_names,
             std::optional<std::uint64_t> limit);

  // Throws Error beyond the limit, or once a class has lost over half of its images.
  void spend(std::uint64_t images, std::optional<int> label);

 private:
  struct Class {
    std::uint64_t images = 0;
    std::uint64_t lost = 0;
  };

  const std::vector<std::string>* class_names_;
  std::vector<Class> classes_;  // none under the user's limit
  std::uint64_t limit_ = 0;
  std::uint64_t spent_ = 0;
};

}  // namespace paceline
