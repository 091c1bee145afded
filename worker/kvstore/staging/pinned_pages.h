#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "worker/device/device.h"

namespace paceline {

// The pages of host memory that a store has pinned: only those that its devices copy to or from.
// The memory outlives this. For one thread.
class PinnedPages {
 public:
  // Pins the pages under `ranges`, as far as they have not been.
  void cover(Device& device, std::vector<std::span<std::byte>> ranges);

 private:
  struct Run {
    std::byte* begin = nullptr;
    Memory pin;  // null if the system refused, which is not tried again
  };

  void cover_pages(Device& device, std::byte* begin, std::byte* end);

  std::map<std::byte*, Run> runs_;  // by their ends
};

}  // namespace paceline
