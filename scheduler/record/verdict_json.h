#pragma once

#include <nlohmann/json_fwd.hpp>

#include "scheduler/verdict/verdict.h"

namespace paceline::verdict {

nlohmann::ordered_json to_json(const Verdict& verdict);

// Null for a job that takes none.
nlohmann::ordered_json local_steps_json(const wire::LocalStepsDescription& local);

// The totals of the whole run. Null if no step was timed.
nlohmann::ordered_json accounts_json(const JobAccounts& accounts, const JobOutline& job);

}  // namespace paceline::verdict
