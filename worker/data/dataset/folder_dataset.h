#pragma once

#include <filesystem>
#include <memory>

#include "worker/data/dataset/file_formats.h"

namespace paceline {

// Each folder in one of `files` is a class, numbered in the order of the names. Its samples are
// the images in it and below it, through links too, in the order of their paths. Throws Error.
std::unique_ptr<Dataset> open_folder_dataset(DataFiles files, const DataSource& source);

// All of a file, in `buffer`. Throws DamagedData if it is missing, forbidden, no file or too large.
std::span<const std::uint8_t> read_image_file(const std::filesystem::path& path,
                                              std::vector<std::uint8_t>& buffer);

}  // namespace paceline
