#pragma once

#include <string>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// Between SIGTERM and SIGKILL.
inline constexpr Seconds kTimeToStop{3};
// For a host to report its members' ends and hang up.
inline constexpr Seconds kTimeToReport{2};

// `paceline agent`, which the launcher runs once on each host. It starts that host's members, and
// passes on their output and their ends. When the launcher goes or falls silent, it ends them,
// and all that they have started.
int agent_command(const std::vector<std::string>& arguments);

}  // namespace paceline
