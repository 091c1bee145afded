#pragma once

#include <filesystem>

#include "launcher/plan/job_plan.h"
#include "launcher/supervise/failure_analysis.h"

namespace paceline {

// Runs the job, and after a failure that may not recur runs it again from its last checkpoint, as
// often as --max-restarts allows. Returns when no member is left. The status is 0 if all went well;
// otherwise the failure is in the run's summary.
JobResult supervise(const JobPlan& plan, const std::filesystem::path& run_directory);

}  // namespace paceline
