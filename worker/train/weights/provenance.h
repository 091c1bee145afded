#pragma once

#include "worker/kvstore/kvstore.h"
#include "worker/train/config/flags.h"
#include "worker/train/config/inheritance.h"

namespace paceline {

// Finds the file that --init-from or --load-epoch stands for, and what lies beside it to tell how
// it was trained. Throws Error.
Inheritance find_inheritance(const Flags& flags);

// Collective, for a run that is not resumed. Only worker 0 needs the file, and tells the others.
Inheritance share_inheritance(const Flags& flags, KVStore& store);

}  // namespace paceline
