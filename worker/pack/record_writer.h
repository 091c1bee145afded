#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/files/atomic_file.h"

namespace paceline {

// Writes a .rec with its .idx and .classes. None appears or changes before commit(). Every failure
// is an Error that names the file.
class RecordWriter {
 public:
  struct Options {
    std::vector<std::string> class_names;        // with none, there is no .classes afterwards
    std::vector<std::filesystem::path> sources;  // which are never replaced
    std::filesystem::path names_file;            // that they came from; it may be the .classes
    bool overwrite = false;
  };

  // Makes the folder if need be. Refuses at once what commit() would.
  RecordWriter(std::filesystem::path path, Options options);

  void add(std::uint64_t key, std::span<const std::uint8_t> record);
  void commit();

 private:
  bool keeps_names_file() const;
  void check_outputs() const;

  std::filesystem::path path_;
  Options options_;
  std::string names_text_;
  std::optional<AtomicFile> records_;
  std::uint64_t offset_ = 0;
  std::string index_;
};

}  // namespace paceline
