#pragma once

#include "launcher/hosts/launch_config.h"

namespace paceline {

// `paceline launch --join`. Adds workers to a running job, again after each of its restarts, and
// returns their exit status when they have ended. A signal takes them away, and the job goes on.
// Throws Error if it cannot start.
int join_job(LaunchConfig config);

}  // namespace paceline
