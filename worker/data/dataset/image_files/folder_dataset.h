#pragma once

#include <memory>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// Each folder in one of `files` is a class, as class_folders.h tells. Throws Error, also where the
// folders are plainly not classes.
std::unique_ptr<Dataset> open_folder_dataset(DataFiles files, const DataSource& source);

}  // namespace paceline
