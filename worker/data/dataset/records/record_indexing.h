#pragma once

#include <filesystem>
#include <vector>

#include "worker/data/dataset/file_formats.h"
#include "worker/data/dataset/sample_index.h"

namespace paceline {

// The .idx file that a writer leaves beside a RecordIO file, with all its records.
std::filesystem::path own_listing(const std::filesystem::path& records);

// Scans record files, whose content is at `unpacked`, several at a time. `listings` are the .idx
// files that the user gave: none, one for each file, or one whose offsets run through all the
// files. Every gap has a count of records, unless it is a cut of unknown size. Throws Error.
SampleIndex index_records(const DataFiles& files,
                          const std::vector<std::filesystem::path>& unpacked,
                          const std::vector<std::filesystem::path>& listings,
                          const DataSource& source);

}  // namespace paceline
