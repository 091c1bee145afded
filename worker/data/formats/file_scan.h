#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/data/formats/unused_files.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {

// Labels lie below this. It is where float32, in which RecordIO stores them, stops being exact.
inline constexpr int kLabelLimit = 1 << 24;

// The highest position that can be chosen among a record's labels.
inline constexpr int kHighestLabelIndex = 9999;

// A record reaches beyond the end of its file.
class CutShort : public DamagedData {
 public:
  using DamagedData::DamagedData;
};

// A place in a file where records should be, and none is usable.
struct Gap {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;  // passed over from there
  std::string reason;
  std::uint64_t records = 1;  // that it held; 0: not known
  bool cut = false;           // the file ends in it, before its time
};

struct ScanOptions {
  std::string name;                // of the file, for messages
  std::optional<int> label_index;  // which of a record's labels is its class
};

// Where the records of one file are, in ascending order, and their labels.
struct FileScan {
  // A file is refused with more gaps than this, or with so many before its first record.
  static constexpr std::size_t kMostGaps = 100'000;
  static constexpr std::size_t kMostLeadingGaps = 10'000;

  std::vector<std::uint64_t> offsets;
  std::vector<std::int32_t> labels;
  std::vector<Gap> gaps;
  UnusedFiles unused;  // of an archive

  // These throw Error, naming `path`: for a label that is no class, and for too many gaps.
  void add_record(const std::string& path, std::uint64_t offset, double label);
  void add_gap(const std::string& path, Gap gap);

  // Describes the record that would be added next.
  std::string describe_next(const std::string& path, std::uint64_t offset) const;
};

bool is_class(double label);

// Whether a record with so many labels, at least one, has a class under the user's choice.
bool tells_class(std::uint64_t labels, std::optional<int> label_index);

// Throws Error for a record that has not.
[[noreturn]] void refuse_labels(const std::string& record, std::uint64_t labels,
                                std::optional<int> label_index);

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
