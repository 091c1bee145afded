#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace paceline {

// Labels lie below this. It is where float32, in which RecordIO stores them, stops being exact.
inline constexpr int kLabelLimit = 1 << 24;

// A place in a file where a record should be, and none is usable.
struct Gap {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;  // passed over from there; 0 if it is known to be one record
  std::string reason;
};

// Where the records of one file are, in ascending order, and their labels.
struct FileScan {
  // More gaps than this, and a file is refused.
  static constexpr std::size_t kMostGaps = 100'000;

  std::vector<std::uint64_t> offsets;
  std::vector<std::int32_t> labels;
  std::vector<Gap> gaps;

  // These throw Error, naming `path`: for a label that is no class, and beyond kMostGaps.
  void add_record(const std::string& path, std::uint64_t offset, double label);
  void add_gap(const std::string& path, Gap gap);
};

// Shared by a scan and the thread that watches it.
struct ScanMeter {
  std::atomic<std::uint64_t> position = 0;  // in the file
  std::atomic<bool> cancelled = false;

  // Throws Error once cancelled.
  void reach(std::uint64_t offset);
};

// Such as "record 7 of train.rec (at byte 81920)".
std::string describe_record(const std::string& path, std::uint64_t number, std::uint64_t offset);

}  // namespace paceline
