#pragma once

#include "scheduler/verdict/breakdown.h"

namespace paceline::verdict {

// Fills in the links and the bytes of a breakdown that has its workers.
void add_link_loads(const Period& period, const JobOutline& job, Breakdown& breakdown);

}  // namespace paceline::verdict
