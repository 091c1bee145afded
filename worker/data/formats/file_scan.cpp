#include "worker/data/formats/file_scan.h"

#include <cmath>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {

void FileScan::add_record(const std::string& path, std::uint64_t offset, double label) {
  if (!is_class(label)) {
    fail("cannot use {}: its label is {}; a label is a whole number between 0 and {}",
         describe_next(path, offset), label, kLabelLimit - 1);
  }
  offsets.push_back(offset);
  labels.push_back(static_cast<std::int32_t>(label));
}

void FileScan::add_gap(const std::string& path, Gap gap) {
  if (gaps.size() == kMostGaps) {
    fail("{} has more than {} damaged records. The first is at byte {}: {}", path, kMostGaps,
         gaps.front().offset, gaps.front().reason);
  }
  if (offsets.empty() && gaps.size() == kMostLeadingGaps) {
    fail("none of the first {} records of {} is a labelled image. The first is at byte {}: {}",
         kMostLeadingGaps, path, gaps.front().offset, gaps.front().reason);
  }
  gaps.push_back(std::move(gap));
}

std::string FileScan::describe_next(const std::string& path, std::uint64_t offset) const {
  return describe_record(path, offsets.size() + gaps.size(), offset);
}

bool is_class(double label) {
  return label >= 0 && label < kLabelLimit && label == std::floor(label);
}

bool tells_class(std::uint64_t labels, std::optional<int> label_index) {
  return label_index ? std::cmp_less(*label_index, labels) : labels == 1;
}

void refuse_labels(const std::string& record, std::uint64_t labels,
                   std::optional<int> label_index) {
  if (label_index) {
    fail("{} has {}, so none for --label-index {}, which counts from 0", record,
         format_count(labels, "label"), *label_index);
  }
  fail(
      "{} has {} labels, and an image is trained on one class.\n"
      "If one of them is the class, choose it with --label-index: 0 takes the first.",
      record, labels);
}

void ScanMeter::reach(std::uint64_t offset) {
  position.store(offset, std::memory_order_relaxed);
  if (cancelled.load(std::memory_order_relaxed)) fail("the scan was cancelled");
}

std::string describe_record(const std::string& path, std::uint64_t number, std::uint64_t offset) {
  return fmt::format("record {} of {} (at byte {})", number, path, offset);
}

}  // namespace paceline
