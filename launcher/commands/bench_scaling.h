#pragma once

#include <string>
#include <vector>

namespace paceline {

// `paceline bench scaling`: trains briefly with more and more workers, and prints the efficiency.
int bench_scaling(std::vector<std::string> arguments);

}  // namespace paceline
