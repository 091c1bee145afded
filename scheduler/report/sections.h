#pragma once

// The parts of a run's page. Each is empty, or says why it has nothing, if the run lacks its
// figures.

#include <string>

#include "scheduler/report/html.h"
#include "scheduler/report/run_record.h"

namespace paceline::report {

// The last part of the run's path.
std::string run_name(const RunRecord& run);
// Such as "resnet50", or empty for a program that names none.
std::string network_name(const RunRecord& run);
const char* state_name(RunRecord::State state);

Html heading(const RunRecord& run);
Html verdict_section(const RunRecord& run);
Html headline_figures(const RunRecord& run);

Html breakdown_section(const RunRecord& run);
// The causes that took any of `time`, with or without their shares.
Html cause_legend(const TimeByBottleneck& time, bool with_shares);
// A bar that `time` fills.
Html cause_bar(const TimeByBottleneck& time);

Html throughput_section(const RunRecord& run);
Html learning_section(const RunRecord& run);

Html link_section(const RunRecord& run);
Html placement_section(const RunRecord& run);
Html tables_section(const RunRecord& run);

Html events_section(const RunRecord& run);
Html skipped_section(const RunRecord& run);
Html settings_section(const RunRecord& run);

}  // namespace paceline::report
