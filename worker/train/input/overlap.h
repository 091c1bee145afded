#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/data/dataset/dataset.h"

namespace paceline {

struct NamedData {
  const Dataset* data = nullptr;
  std::string path;          // as the user gave it
  std::uint64_t images = 0;  // its image_fingerprint()
};

// Validation may use the training images only where the user has named those outright, and this
// then returns a warning. Throws Error if a folder merely led to the training files, or if only
// some files are in both.
std::optional<std::string> check_overlap(const NamedData& training, const NamedData& validation);

}  // namespace paceline
