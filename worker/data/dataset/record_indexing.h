#pragma once

#include <filesystem>
#include <vector>

#include "worker/data/dataset/file_formats.h"
#include "worker/data/dataset/sample_index.h"

namespace paceline {

// Scans record files, several at a time. `listings` are RecordIO's .idx files: none, one for each
// file, or one whose offsets run through all the files. Throws Error.
SampleIndex index_records(const DataFiles& files,
                          const std::vector<std::filesystem::path>& listings,
                          const DataSource& source);

}  // namespace paceline
