#pragma once

#include <string>
#include <vector>

#include "launcher/hosts/host_file.h"
#include "launcher/hosts/launch_config.h"

namespace paceline {

// The hosts that a job may use: those of its host file, or of Slurm's or MPI's allocation, or this
// machine. Throws Error if there are none.
HostList find_hosts(const LaunchConfig& config);

// Expands Slurm's counts, such as "72(x2),36". Throws Error for anything else.
std::vector<int> parse_slurm_counts(const std::string& text);

}  // namespace paceline
