#pragma once

#include <string>

#include "scheduler/job/job.h"
#include "scheduler/record/table_totals.h"

namespace paceline {

// A job's members, step, speed and tables, as the JSON that `paceline status` shows.
std::string status_json(const Job& job, const TableTotals& tables = {});

}  // namespace paceline
