#pragma once

// Tells weights that have diverged from those that are infinite on purpose.

#include <cstdint>
#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "scheduler/checkpoint/checkpoint.h"

namespace paceline {

struct Nonfinite {
  std::string fault;             // such as "key 'w' holds a NaN"; empty if there is none
  std::uint64_t infinities = 0;  // that may be meant, as in a mask or a running minimum
};

// What an optimizer has updated must be finite, and so must its state. What was only assigned may
// be infinite, and what was never updated may hold anything. In a `network` of the trainer's, all
// must be finite.
Nonfinite find_nonfinite(const std::vector<KeyState>& keys, bool network);

// Of a safetensors file, in which only the tensors `may_be_nonfinite` need not be finite. Throws
// Error.
Nonfinite find_nonfinite(const std::filesystem::path& model,
                         const std::set<std::string>& may_be_nonfinite = {});

}  // namespace paceline
