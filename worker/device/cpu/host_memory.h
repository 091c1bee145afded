#pragma once

#include <cstddef>

#include "worker/device/scratch.h"

namespace paceline::cpu {

// Aligned to 64 bytes and not initialised. Large blocks ask for huge pages, and go back to the
// system when freed. Throws Error if there is no room.
Memory allocate_host(std::size_t bytes);

// The temporaries that all kernels on one stream share. Nothing in them outlives a launch.
struct Workspace {
  Scratch weights{allocate_host};     // in the layout that an algorithm prefers
  Scratch activation{allocate_host};  // an activation or its gradient
  Scratch algorithm{allocate_host};   // whatever else the algorithm needs
};

}  // namespace paceline::cpu
