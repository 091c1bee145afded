#include "worker/kvstore/staging/pinned_pages.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>

namespace paceline {

// Ranges that touch are pinned as one, since a copy must be cut wherever two pinned runs meet.
void PinnedPages::cover(Device& device, std::vector<std::span<std::byte>> ranges) {
  const auto page = static_cast<std::uintptr_t>(::getpagesize());
  const auto page_of = [&](std::byte* byte) {
    return byte - reinterpret_cast<std::uintptr_t>(byte) % page;
  };
  std::ranges::sort(ranges, {}, &std::span<std::byte>::data);
  for (auto range = ranges.begin(); range != ranges.end();) {
    std::byte* begin = page_of(range->data());
    std::byte* end = begin;
    for (; range != ranges.end() && page_of(range->data()) <= end; ++range) {
      end = std::max(end, page_of(&range->back()) + page);
    }
    cover_pages(device, begin, end);
  }
}

void PinnedPages::cover_pages(Device& device, std::byte* begin, std::byte* end) {
  while (begin < end) {
    const auto next = runs_.upper_bound(begin);
    if (next != runs_.end() && next->second.begin <= begin) {
      begin = next->first;
      continue;
    }
    std::byte* gap_end = next == runs_.end() ? end : std::min(end, next->second.begin);
    runs_[gap_end] = {begin, device.pin({begin, gap_end})};
  }
}

}  // namespace paceline
