#pragma once

#include <string>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// Works out which files the user means by `path`, which are never none, and their one format.
// Throws Error.
DataFiles find_data_files(const std::string& path, Split split);

}  // namespace paceline
