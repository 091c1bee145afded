#pragma once

#include <string>
#include <vector>

namespace paceline {

// `paceline bench`. Runs a benchmark's program as the workers of a job that leaves no files.
int bench_command(const std::vector<std::string>& arguments);

}  // namespace paceline
