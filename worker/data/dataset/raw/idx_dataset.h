#pragma once

#include <memory>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// Images are unsigned bytes, N x H x W or N x H x W x C. Their labels are in the file beside them
// that has "labels" and "idx1" in its name. Gzip images are unpacked into memory. Throws Error.
std::unique_ptr<Dataset> open_idx_dataset(DataFiles files, const DataSource& source);

}  // namespace paceline
