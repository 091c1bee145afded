#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// Data files in a form that can be read at any offset, which gzip cannot. Those are unpacked into
// the source's cache, by one of a host's processes for all of them and for later runs. Without a
// cache that can be written, they go to a temporary folder that lasts as long as this object.
class UnpackedFiles {
 public:
  // Throws Error, also rather than take over half of the disk's free space.
  UnpackedFiles(const std::vector<std::filesystem::path>& files, const DataSource& source);

  // For each of the files, itself or its copy.
  const std::vector<std::filesystem::path>& paths() const { return paths_; }

 private:
  struct Remove {
    void operator()(const std::filesystem::path* folder) const;
  };

  const std::filesystem::path& choose_folder(const DataSource& source);

  std::vector<std::filesystem::path> paths_;
  std::unique_ptr<const std::filesystem::path, Remove> temporary_;
};

}  // namespace paceline
