#pragma once

// No flag is ignored in silence. One that is meant to change what is learned, and cannot, is an
// error. One that only concerns speed, or a part that this kind of run lacks, is named.

#include <string>

#include "worker/train/config/settings.h"

namespace paceline {

// Throws UsageError for a flag that would do nothing, or something else than it says, with this
// network and data.
void require_effects(const Flags& flags, const Settings& settings, const RunContext& context);

// Such as "--compute-threads (with --gpus)"; or "".
std::string describe_unused_flags(const Flags& flags);

}  // namespace paceline
