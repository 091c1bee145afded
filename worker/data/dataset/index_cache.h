#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/file_descriptor.h"
#include "worker/data/dataset/file_formats.h"
#include "worker/data/dataset/sample_index.h"

namespace paceline {

// $PACELINE_CACHE_DIR, or paceline/ in the user's cache folder, or a private one under /var/tmp:
// the first that can be written. Empty if none can.
std::filesystem::path default_index_cache();

// The index of `files`: from the source's cache while they and `inputs` are unchanged, and
// otherwise from `build`. Of the processes that ask at once, one builds it and the others wait for
// that one, or until it is gone. A cache that cannot be written adds a warning to `files`.
SampleIndex cached_index(DataFiles& files, const std::vector<std::filesystem::path>& inputs,
                         const DataSource& source, const std::function<SampleIndex()>& build);

// What is kept in the cache besides indexes: copies of gzip files.
inline constexpr std::string_view kUnpackedExtension = ".unpacked";

// The name of the cache's file for `key`.
std::string cache_entry_name(std::string_view key, std::string_view extension);

// Waits until no other process makes that file, and says meanwhile that one does `work`. The lock
// ends with the descriptor or its process. Where locks do not work, each process goes on at once.
FileDescriptor lock_cache_entry(const DataSource& source, std::string_view name,
                                std::string_view work);

// Removes what has not been used for 30 days, and what killed processes have left half written.
void remove_unused_entries(const std::filesystem::path& folder);

}  // namespace paceline
