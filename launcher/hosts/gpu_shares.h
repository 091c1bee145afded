#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/hosts/placement.h"

namespace paceline {

struct GpuHost {
  Post post;
  std::string machine;       // equal for entries that are one machine
  std::optional<int> found;  // its GPUs, once it has said
};

struct GpuChoice {
  std::map<int, std::vector<int>> by_worker;  // numbered from 0 on each machine
  std::vector<std::string> warnings;
};

// Divides each host's slots among its workers, unless `command` chooses its own devices or no host
// has a GPU. Throws Error if a host has too few, or warns if it has yet to say.
GpuChoice choose_gpu_shares(std::span<const GpuHost> hosts,
                            const std::vector<std::string>& command);

}  // namespace paceline
