#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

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

}  // namespace paceline
