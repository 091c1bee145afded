#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "common/run/checkpoint_manifest.h"

namespace paceline {

// Tells a file from another, and from itself after a write, without reading it.
struct FileVersion {
  std::uint64_t inode = 0;
  std::uint64_t bytes = 0;
  std::int64_t modified = 0;  // nanoseconds

  bool operator==(const FileVersion&) const = default;
};

// All zero if there is no such file. A relative path starts at the descriptor `folder`.
FileVersion version_of(int folder, const std::filesystem::path& path);

// The files that hold the tables of a published checkpoint, to which the next may add one.
struct TableChain {
  struct File {
    Checksum checksum;
    FileVersion version;  // when it had that checksum
  };

  std::uint64_t bytes() const;

  // Whether these tables had better be written whole, on a disk that has or can make such `room`.
  // In a hurry a chain may grow further, since a whole file might not be done in time.
  bool should_end(std::span<const ManifestTable> now, std::uint64_t room,
                  bool hurried = false) const;

  // The table as the files have it, if the rows that have changed since make it `now`. Else null.
  const ManifestTable* base_of(const ManifestTable& now) const;

  std::filesystem::path checkpoint;
  std::vector<File> files;
  std::vector<ManifestTable> tables;
};

}  // namespace paceline
