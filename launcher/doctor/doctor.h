#pragma once

#include <string>
#include <vector>

namespace paceline {

// `paceline doctor`. The status is 1 if a job would fail on these hosts.
int doctor_command(const std::vector<std::string>& arguments);

}  // namespace paceline
