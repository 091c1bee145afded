#include "worker/data/formats/file_scan.h"

#include <cmath>

#include "common/base/error.h"

namespace paceline {

void FileScan::add_record(const std::string& path, std::uint64_t offset, double label) {
  if (!(label >= 0 && label < kLabelLimit && label == std::floor(label))) {
    fail("cannot use {}: its label is {}; a label is a whole number between 0 and {}",
         describe_record(path, offsets.size() + gaps.size(), offset), label, kLabelLimit - 1);
  }
  offsets.push_back(offset);
  labels.push_back(static_cast<std::int32_t>(label));
}

void FileScan::add_gap(const std::string& path, Gap gap) {
  if (gaps.size() == kMostGaps) {
    fail("{} has more than {} damaged records. The first is at byte {}: {}", path, kMostGaps,
         gaps.front().offset, gaps.front().reason);
  }
  gaps.push_back(std::move(gap));
}

void ScanMeter::reach(std::uint64_t offset) {
  position.store(offset, std::memory_order_relaxed);
  if (cancelled.load(std::memory_order_relaxed)) fail("the scan was cancelled");
}

std::string describe_record(const std::string& path, std::uint64_t number, std::uint64_t offset) {
  return fmt::format("record {} of {} (at byte {})", number, path, offset);
}

}  // namespace paceline
