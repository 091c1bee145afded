#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>

#include "common/base/file_descriptor.h"

namespace paceline {

// A run's metrics.jsonl, which exists from its first line on. The lines are also kept in memory, so
// none is lost to a disk that is full for a while, or to a script that starts to write a file of
// that name. The name is then left to the script.
class MetricsFile {
 public:
  // Unless the run `continues`, removes an earlier one's file. Throws Error.
  MetricsFile(std::filesystem::path directory, bool continues);

  // Warns of the first failure, and tries again with each line.
  void append(std::string_view line);

  // Throws Error if some lines still cannot be written.
  void complete();

  std::uint64_t bytes() const { return text_.size(); }

 private:
  void start_file();
  bool holds_only_what_we_wrote() const;

  std::filesystem::path directory_;
  std::string text_;
  std::filesystem::path path_;
  FileDescriptor file_;
  std::uint64_t written_ = 0;
  bool warned_ = false;
};

// Paceline's whole lines in the metrics of `run`, up to `bytes` of them. Throws Error.
std::string read_metrics(const std::filesystem::path& run,
                         std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max());

}  // namespace paceline
