#pragma once

#include <exception>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/hosts/placement.h"

namespace paceline {

struct GpuHost {
  HostPlan plan;
  std::string machine;       // equal for entries that are one machine
  std::optional<int> found;  // its GPUs, once it has said
};

struct GpuChoice {
  std::map<int, std::vector<int>> by_worker;  // numbered from 0 on each machine
  std::vector<std::string> warnings;
  std::vector<std::exception_ptr> errors;  // one Error for each host that has too few
};

// Divides each host's slots among its workers, unless `command` chooses its own devices or no host
// has a GPU. Too few are only a warning for a host that has yet to say how many it has.
GpuChoice choose_gpu_shares(std::span<const GpuHost> hosts,
                            const std::vector<std::string>& command);

}  // namespace paceline
