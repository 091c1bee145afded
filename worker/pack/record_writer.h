#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "common/files/atomic_file.h"

namespace paceline {

// Writes a .rec with its .idx and .classes. None appears or changes before commit(). Every failure
// is an Error that names the file.
class RecordWriter {
 public:
  // Makes the folder if need be. Without `overwrite`, refuses to replace a file.
  RecordWriter(const std::filesystem::path& path, bool overwrite);

  void add(std::uint64_t key, std::span<const std::uint8_t> record);

  // Takes the text of the .classes. If that is empty, there is no such file afterwards.
  void commit(const std::string& class_names);

 private:
  std::filesystem::path path_;
  AtomicFile records_;
  std::uint64_t offset_ = 0;
  std::string index_;
};

}  // namespace paceline
