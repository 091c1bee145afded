#include "worker/data/dataset/class_names.h"

#include <unordered_set>

#include "common/base/error.h"
#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/text_file.h"

namespace paceline {

std::vector<std::string> read_class_names(const std::filesystem::path& path) {
  TextFile text{InputFile(path)};
  std::vector<std::string> names;
  std::unordered_set<std::string_view> seen;
  while (std::optional<std::string_view> name = text.next_line()) {
    if (name->size() > 2 && name->front() == '"' && name->back() == '"') {
      name = name->substr(1, name->size() - 2);
    }
    if (!seen.insert(*name).second) fail("{} repeats the class '{}'", text.location(), *name);
    if (names.size() == kLabelLimit) fail("{} names over {} classes", path.native(), kLabelLimit);
    names.emplace_back(*name);
  }
  if (names.empty()) fail("{} names no classes", path.native());
  return names;
}

std::string class_name_line(const std::string& name) {
  if (name.find_first_of("\r\n") != std::string::npos) {
    fail("the name of the class '{}' has a line break", name);
  }
  return trimmed(name) != name || name.starts_with('"') ? "\"" + name + "\"\n" : name + "\n";
}

}  // namespace paceline
