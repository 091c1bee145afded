#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// What `text` names: itself if that exists, and otherwise each of its parts between semicolons.
// A part is a path, a glob, or a regular expression for the file name; its matches are sorted by
// their bytes. Nothing comes twice. Throws Error for a part that names nothing.
std::vector<std::filesystem::path> expand_paths(const std::string& text);

// What a folder holds, sorted by bytes, without what file managers and archivers leave there.
// Throws Error.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder);

// The same, and adds what it leaves out to `unused`.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder,
                                                          UnusedFiles& unused);

}  // namespace paceline
