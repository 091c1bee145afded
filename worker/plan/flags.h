#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/plan/scenario.h"

namespace paceline {

struct PlanRequest {
  Scenario scenario;
  std::vector<int> sizes;  // counts of workers, ascending
  bool json = false;
};

// Reads the run that the words name, if any, and puts stated figures in place of its own. None if
// it printed the help. Throws UsageError for a wrong command line.
std::optional<PlanRequest> read_request(const std::vector<std::string>& words);

}  // namespace paceline
