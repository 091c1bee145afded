#pragma once

#include <string>

#include "scheduler/report/run_record.h"

namespace paceline::report {

// report.html: one page that works offline.
std::string run_page(const RunRecord& run);

}  // namespace paceline::report
