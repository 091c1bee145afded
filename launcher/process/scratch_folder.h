#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>

#include "common/base/error.h"

namespace paceline {

// A new folder among the temporary files, which goes with this object. Throws Error.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::string& purpose) {
    std::string name = std::filesystem::temp_directory_path() / ("paceline-" + purpose + "-XXXXXX");
    if (::mkdtemp(name.data()) == nullptr) fail_errno("cannot create {}", name);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace paceline
