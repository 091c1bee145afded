#pragma once

#include <string>

#include "launcher/plan/job_plan.h"

namespace paceline {

// The placement, and the commands that would run, without the secret. No host is contacted.
std::string describe_dry_run(const JobPlan& plan);

}  // namespace paceline
