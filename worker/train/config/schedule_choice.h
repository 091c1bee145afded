#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/kvstore/position/step_plan.h"
#include "worker/train/config/flags.h"
#include "worker/train/config/rate_choice.h"
#include "worker/train/config/schedule.h"

namespace paceline {

// Throws UsageError if the flags ask for two schedules at once.
Schedule choose_schedule(const Flags& flags, const RateBasis& basis, const StepPlan& plan);

// A warning if --lr-factor and --lr-step-epochs cancel each other.
std::optional<std::string> factor_warning(const Flags& flags);

}  // namespace paceline
