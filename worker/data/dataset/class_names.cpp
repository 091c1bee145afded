#include "worker/data/dataset/class_names.h"

#include <algorithm>
#include <unordered_set>

#include "common/base/error.h"
#include "common/base/text.h"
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

std::string class_names_text(const std::vector<std::string>& names) {
  const auto is_control = [](unsigned char letter) { return letter < ' ' && letter != '\t'; };
  std::string text;
  for (const std::string& name : names) {
    if (!is_utf8(name) || std::ranges::any_of(name, is_control)) {
      fail(
          "the name of the class {:?} is not one line of UTF-8 text.\n"
          "Rename its folder. For names in another encoding: convmv -f CP1252 -t UTF-8 --notest *",
          name);
    }
    const bool quoted =
        trimmed(name) != name || name.starts_with('"') || name.starts_with(kByteOrderMark);
    text += quoted ? "\"" + name + "\"\n" : name + "\n";
  }
  return text;
}

}  // namespace paceline
