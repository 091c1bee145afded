#pragma once

// Images that lie in files of their own.

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

namespace paceline {

// By its ending, or else by its content. It need not be of a format that is decoded. A file that
// may not be read could be one. Throws Error if the disk fails.
bool may_be_image_file(const std::filesystem::path& path);

// All of a file, in `buffer`. Throws DamagedData if it is missing, forbidden, no file or too large.
std::span<const std::uint8_t> read_image_file(const std::filesystem::path& path,
                                              std::vector<std::uint8_t>& buffer);

}  // namespace paceline
