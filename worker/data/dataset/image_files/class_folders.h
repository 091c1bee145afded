#pragma once

#include <filesystem>
#include <vector>

#include "worker/data/dataset/dataset.h"
#include "worker/data/dataset/sample_index.h"

namespace paceline {

inline constexpr int kMostFolderDepth = 32;  // below a class's folder

// Finds the images in and below each class folder of `roots`, and accounts for all else there. It
// follows links, and enters no folder twice. Classes are numbered in the order of their names, or
// of their values if all are numbers. Throws Error for a link that is broken and may stand for a
// folder, or that puts a folder into two classes.
SampleIndex index_class_folders(const std::vector<std::filesystem::path>& roots,
                                const DataSource& source);

}  // namespace paceline
