#pragma once

#include <string>

#include "scheduler/job/job.h"

namespace paceline {

// A job's members, step and speed, as the JSON that `paceline status` shows.
std::string status_json(const Job& job);

}  // namespace paceline
