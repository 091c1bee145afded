#pragma once

// Tells the formats of data files apart, by content and by name.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <vector>

#include "worker/data/dataset/data_files.h"

namespace paceline {

inline constexpr const char* kWhatIsRead =
    "Give RecordIO (.rec) or TFRecord files, a folder of class folders, or an IDX image file.";

// The N of a name that ends in "-of-N" or has it before an extension, or 0.
std::size_t stated_shards(const std::filesystem::path& path);

// A record file whose first bytes are damaged must not pass for a stray file.
std::optional<DataFormat> format_by_name(const std::filesystem::path& path);

// The record files among `candidates`, which may be none. Throws Error if their formats differ.
DataFiles pick_record_files(const std::vector<std::filesystem::path>& candidates);

// For files that the user has named: record files, or one IDX image file. Throws Error otherwise.
DataFiles recognise_files(const std::vector<std::filesystem::path>& paths);

}  // namespace paceline
