#pragma once

// The binary versions of CIFAR-10 and CIFAR-100. A file is rows of one label byte, or of a coarse
// and a fine one, and then the red, the green and the blue plane of a 32 x 32 image.

#include <filesystem>
#include <memory>
#include <vector>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// They have no signature, so this goes by the name, and by the size of a .bin of another name.
bool is_cifar_file(const std::filesystem::path& path);

// The files for the split in a folder as it is downloaded, or in the one above that. Throws Error
// if some are missing.
std::vector<std::filesystem::path> find_cifar_files(const std::filesystem::path& folder,
                                                    Split split);

// With CIFAR-100's fine labels, unless label 0 is chosen, and the class names beside the files if
// there are any. Throws Error.
std::unique_ptr<Dataset> open_cifar_dataset(DataFiles files, const DataSource& source);

}  // namespace paceline
