#pragma once

#include <string>
#include <vector>

namespace paceline {

// `paceline relay`, which under `paceline run` the launcher starts in place of ssh. It has a node
// start its agent, joins its own standard streams to the agent's, and exits with the agent's
// status. It waits for a node that is absent.
int relay_command(const std::vector<std::string>& arguments);

}  // namespace paceline
