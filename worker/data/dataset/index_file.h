#pragma once

// A SampleIndex on disk, for this host alone: its key, its arrays as they lie in memory, and a
// checksum.

#include <filesystem>
#include <optional>
#include <string>

#include "worker/data/dataset/sample_index.h"

namespace paceline {

// Atomically. Throws Error.
void write_index_file(const std::filesystem::path& path, const std::string& key,
                      const SampleIndex& index);

// Nothing if the file is absent, damaged, of another version or for another key.
std::optional<SampleIndex> read_index_file(const std::filesystem::path& path,
                                           const std::string& key);

}  // namespace paceline
