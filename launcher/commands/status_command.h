#pragma once

#include <string>
#include <vector>

namespace paceline {

// `paceline status`: a running job's members, step and speed, from its run directory or from its
// scheduler.
int status_command(const std::vector<std::string>& arguments);

}  // namespace paceline
