#pragma once

#include <string>

#include "worker/plan/flags.h"

namespace paceline {

// What was assumed, a table with a row for each size, and how to follow its advice.
std::string plan_as_text(const PlanRequest& request);

// A line for each size.
std::string plan_as_json(const PlanRequest& request);

}  // namespace paceline
