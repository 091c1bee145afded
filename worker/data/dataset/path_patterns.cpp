#include "worker/data/dataset/path_patterns.h"

#include <glob.h>
#include <regex.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <sstream>

#include "common/base/error.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

bool is_clutter(const std::string& name) {
  constexpr std::array kNames = {"__MACOSX",     "@eaDir",      "#recycle",
                                 "$RECYCLE.BIN", "lost+found",  "System Volume Information",
                                 "Thumbs.db",    "__pycache__", "desktop.ini"};
  return name.starts_with('.') || std::ranges::find(kNames, name) != kNames.end();
}

std::vector<std::string> match_glob(const std::string& pattern) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  if (::glob(pattern.c_str(), GLOB_BRACE | GLOB_TILDE | GLOB_NOSORT, nullptr, &found) != 0) {
    return {};
  }
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

// MXNet's way to name several files.
std::vector<std::string> match_regex(const fs::path& pattern) {
  const fs::path folder = pattern.parent_path();
  const std::string name = pattern.filename();
  regex_t regex{};
  if (name.find_first_of("*+?[(") == std::string::npos || !is_present(folder / ".") ||
      ::regcomp(&regex, ("^(" + name + ")$").c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    return {};
  }
  const std::unique_ptr<regex_t, void (*)(regex_t*)> owner(&regex, ::regfree);
  std::vector<std::string> matches;
  for (const fs::directory_entry& entry : list_folder(folder / ".")) {
    const fs::path file = entry.path().filename();
    if (::regexec(&regex, file.c_str(), 0, nullptr, 0) == 0) matches.push_back(folder / file);
  }
  return matches;
}

std::vector<std::string> expand_part(const std::string& part) {
  std::error_code reason;
  if (fs::exists(fs::status(part, reason))) return {part};
  std::vector<std::string> matches = match_glob(part);
  if (matches.empty()) matches = match_regex(part);
  if (matches.empty()) {
    if (part.find_first_of("*?[{") != std::string::npos) fail("no file matches {}", part);
    fail("cannot open {}: {}", part, reason.message());
  }
  std::ranges::sort(matches);
  return matches;
}

}  // namespace

std::vector<fs::path> expand_paths(const std::string& text) {
  if (is_present(text)) return {text};
  std::vector<fs::path> paths;
  std::set<std::string> seen;
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, ';');) {
    if (part.empty()) continue;
    for (const std::string& path : expand_part(part)) {
      if (seen.insert(path).second) paths.emplace_back(path);
    }
  }
  if (paths.empty()) fail("'{}' names no file", text);
  return paths;
}

std::vector<fs::directory_entry> list_folder(const fs::path& folder) {
  UnusedFiles ignored;
  return list_folder(folder, ignored);
}

std::vector<fs::directory_entry> list_folder(const fs::path& folder, UnusedFiles& unused) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != end(at); at.increment(error)) {
    entries.push_back(*at);
  }
  if (error) fail("cannot list {}: {}", folder.native(), error.message());
  std::ranges::sort(entries, {}, [](const fs::directory_entry& entry) -> const std::string& {
    return entry.path().native();
  });
  std::erase_if(entries, [&](const fs::directory_entry& entry) {
    const bool clutter = is_clutter(entry.path().filename());
    if (clutter) unused.add(entry.path());
    return clutter;
  });
  return entries;
}

}  // namespace paceline
