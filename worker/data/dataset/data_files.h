#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

enum class DataFormat : std::uint8_t { kRecordIo, kTfRecord, kIdx, kFolders };

struct DataFiles {
  DataFormat format = DataFormat::kRecordIo;
  // Record files, folders of class folders, or one IDX image file. Never none.
  std::vector<std::filesystem::path> paths;
  std::vector<std::string> warnings;
};

// Works out which files the user means by `path`, and their one format. Throws Error.
DataFiles find_data_files(const std::string& path, Split split);

}  // namespace paceline
