#pragma once

#include "worker/train/config/settings.h"

namespace paceline {

// Throws UsageError for flags that contradict each other, or if they must tell what the first
// weights expect and do not.
Preprocessing choose_preprocessing(const Flags& flags, const NetworkOptions& network,
                                   const RunContext& context);

}  // namespace paceline
