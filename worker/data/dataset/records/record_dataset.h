#pragma once

#include <memory>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// The records of files of one format, numbered file by file and in file order. With .idx
// files, one for each or one for them all joined, only those that are listed. Throws Error.
std::unique_ptr<Dataset> open_record_dataset(DataFiles files, const DataSource& source);

}  // namespace paceline
