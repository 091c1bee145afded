#pragma once

#include <string>
#include <vector>

#include "launcher/hosts/launch_config.h"

namespace paceline {

// Runs the job and returns its exit status, after printing the cause of a failure. Throws Error if
// it cannot start.
int launch(const LaunchConfig& config);

// `paceline launch`.
int launch_command(const std::vector<std::string>& arguments);

}  // namespace paceline
