#include "worker/data/dataset/split_names.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/text.h"

namespace paceline {

SplitName split_name_of_word(std::string_view word) {
  if (word == "train" || word == "training") return SplitName::kTraining;
  if (word == "val" || word == "valid" || word == "validation") return SplitName::kValidation;
  return word == "test" ? SplitName::kTest : SplitName::kNone;
}

SplitName split_name_of(const std::filesystem::path& path) {
  SplitName last = SplitName::kNone;
  std::string word;
  for (const char letter : lower_case(path.filename()) + ".") {
    if (letter >= 'a' && letter <= 'z') {
      word += letter;
      continue;
    }
    const SplitName told = split_name_of_word(std::exchange(word, ""));
    if (told != SplitName::kNone) last = told;
  }
  return last;
}

bool any_named(const std::vector<std::filesystem::path>& paths, SplitName name) {
  return std::ranges::find(paths, name, split_name_of) != paths.end();
}

std::vector<std::filesystem::path> for_split(const std::vector<std::filesystem::path>& paths,
                                             Split split) {
  const std::vector<SplitName> names =
      split == Split::kTraining
          ? std::vector{SplitName::kTraining, SplitName::kNone}
          : std::vector{SplitName::kValidation, SplitName::kTest, SplitName::kNone};
  for (const SplitName name : names) {
    std::vector<std::filesystem::path> chosen = paths;
    std::erase_if(chosen, [&](const auto& path) { return split_name_of(path) != name; });
    if (!chosen.empty()) return chosen;
  }
  return {};
}

}  // namespace paceline
