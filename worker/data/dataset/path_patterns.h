#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "worker/data/formats/unused_files.h"

namespace paceline {

// A path or a pattern, and what it names, sorted by bytes.
struct PathMatch {
  std::string pattern;
  std::vector<std::filesystem::path> paths;
  bool literal = false;  // the pattern is the one path

  // Whether a file of that name, beside those, would be among them.
  bool would_take(const std::filesystem::path& path) const;
};

// What `text` names: itself if that exists, and otherwise each of its parts between semicolons.
// A part is a path, a glob, or a regular expression for the file name. Braces, as in {a,b} or
// {000..146}, make several of one. Throws Error for a part, or a path from braces, that names
// nothing.
std::vector<PathMatch> match_paths(const std::string& text);

// The paths of those matches. Nothing comes twice.
std::vector<std::filesystem::path> paths_of(const std::vector<PathMatch>& matches);

inline std::vector<std::filesystem::path> expand_paths(const std::string& text) {
  return paths_of(match_paths(text));
}

// What a folder holds, sorted by bytes, without what file managers and archivers leave there.
// Throws Error.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder);

// The same, and adds what it leaves out to `unused`.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder,
                                                          UnusedFiles& unused);

}  // namespace paceline
