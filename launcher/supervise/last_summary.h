#pragma once

// The launcher's share of summary.json. The scheduler writes the rest, if it lives to.

#include <filesystem>
#include <string>

#include "common/base/clock.h"
#include "launcher/plan/job_plan.h"

namespace paceline {

// Before a restart. The failed attempt's summary goes to the logs, as last-attempt.json.
void set_summary_aside(const std::filesystem::path& directory, const std::string& error,
                       const JobPlan& plan);

// Marks the run as failed with `error`, keeping the last figures that there are. Warns if it
// cannot.
void write_last_summary(const std::filesystem::path& directory, const std::string& error,
                        const JobPlan& plan);

// So that report.html agrees with that summary. A failure is ignored.
void redraw_report(const std::filesystem::path& directory, Seconds timeout);

}  // namespace paceline
