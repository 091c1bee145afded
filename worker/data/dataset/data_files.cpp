#include "worker/data/dataset/data_files.h"

#include <fcntl.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "common/base/error.h"
#include "common/base/file_descriptor.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "worker/data/dataset/listed_dataset.h"
#include "worker/data/dataset/path_patterns.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

// Which part of a data set a file or a folder is named for.
enum class SplitName : std::uint8_t { kNone, kTraining, kValidation, kTest };

// `word` is in lower case.
SplitName split_name_of_word(std::string_view word) {
  if (word == "train" || word == "training") return SplitName::kTraining;
  if (word == "val" || word == "valid" || word == "validation") return SplitName::kValidation;
  return word == "test" ? SplitName::kTest : SplitName::kNone;
}

// By the last word of the name that tells one, as in train-00001-of-01024 or cifar10_val.rec.
SplitName split_name_of(const fs::path& path) {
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

bool any_named(const Paths& paths, SplitName name) {
  return std::ranges::find(paths, name, split_name_of) != paths.end();
}

// Those of `paths` that are named for the split, or else for none. Empty if all are for another.
Paths for_split(const Paths& paths, Split split) {
  const std::vector<SplitName> names =
      split == Split::kTraining
          ? std::vector{SplitName::kTraining, SplitName::kNone}
          : std::vector{SplitName::kValidation, SplitName::kTest, SplitName::kNone};
  for (const SplitName name : names) {
    Paths chosen = paths;
    std::erase_if(chosen, [&](const auto& path) { return split_name_of(path) != name; });
    if (!chosen.empty()) return chosen;
  }
  return {};
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool is_forbidden(const fs::path& path) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  return !file && errno == EACCES;
}

const char* name_of(Split split) { return split == Split::kTraining ? "training" : "validation"; }

// A folder with train/ and val/ stands for the one that the split needs. Among other folders, a
// lone train/ is a class.
std::optional<fs::path> split_folder(Paths folders, Split split) {
  const std::size_t others = std::erase_if(folders, [](const fs::path& folder) {
    return split_name_of_word(lower_case(folder.filename())) == SplitName::kNone;
  });
  if (!any_named(folders, SplitName::kTraining) || (others > 0 && folders.size() == 1)) {
    return std::nullopt;
  }
  const Paths chosen = for_split(folders, split);
  if (chosen.empty()) {
    fail("{} has no folder for {}", folders.front().parent_path().native(), name_of(split));
  }
  return chosen.front();
}

bool holds_images(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != end(at); at.increment(error)) {
    if (has_image_extension(at->path())) return true;
  }
  return false;
}

// A few folders with names like seg_train and seg_test are hardly classes. Among many, bullet_train
// and test_tube are.
std::vector<std::string> split_folder_warnings(Paths folders) {
  constexpr std::size_t kFew = 4;
  if (folders.size() > kFew) return {};
  std::erase_if(folders,
                [](const fs::path& folder) { return split_name_of(folder) == SplitName::kNone; });
  const auto first = std::ranges::adjacent_find(folders, std::not_equal_to(), split_name_of);
  if (first == folders.end()) return {};
  return {fmt::format(
      "'{}' and '{}' in {} are taken for classes. If they are splits, give one of them.",
      first[0].filename().native(), first[1].filename().native(), first->parent_path().native())};
}

DataFiles choose_within(const fs::path& folder, const Paths& folders, const Paths& others,
                        Split split);

DataFiles look_into(const fs::path& folder, Split split) {
  Paths folders;
  Paths others;
  for (const fs::directory_entry& entry : list_folder(folder)) {
    std::error_code ignored;
    (entry.is_directory(ignored) ? folders : others).push_back(entry.path());
  }
  // One that is named like a record file must be readable. Another may be one too, so it is named.
  std::vector<std::string> warnings;
  const auto is_stray = [](const fs::path& path) {
    return !format_by_name(path) && !has_image_extension(path) && is_forbidden(path);
  };
  if (const auto stray = std::ranges::find_if(others, is_stray); stray != others.end()) {
    warnings.push_back(fmt::format("left out {} that may not be read, such as {}.",
                                   format_count(std::ranges::count_if(others, is_stray), "file"),
                                   stray->native()));
    // With nothing else there, its own error says more.
    if (!folders.empty() || !std::ranges::all_of(others, is_stray)) std::erase_if(others, is_stray);
  }
  DataFiles files = choose_within(folder, folders, others, split);
  files.warnings.insert(files.warnings.end(), warnings.begin(), warnings.end());
  return files;
}

DataFiles choose_within(const fs::path& folder, const Paths& folders, const Paths& others,
                        Split split) {
  if (DataFiles files = pick_record_files(others); !files.paths.empty()) {
    if (Paths chosen = for_split(files.paths, split); !chosen.empty()) {
      files.paths = std::move(chosen);
    } else {
      files.warnings.push_back(
          fmt::format("{} has no files named for {}, so it takes ones like {}.", folder.native(),
                      name_of(split), files.paths.front().filename().native()));
    }
    if (std::ranges::any_of(folders, holds_images)) {
      files.warnings.push_back(fmt::format("{} has class folders too, but {} is read instead.",
                                           folder.native(), files.paths.front().native()));
    }
    return files;
  }
  if (const std::optional<fs::path> inner = split_folder(folders, split)) {
    return look_into(*inner, split);
  }
  if (DataFiles files = find_by_format(folder, split); !files.paths.empty()) return files;
  if (folders.empty() && std::ranges::any_of(others, has_image_extension)) {
    refuse_flat_folder(folder);
  }
  if (folders.empty()) {
    fail("{} holds neither class folders nor record files.\n{}", folder.native(), kWhatIsRead);
  }
  return {.paths = {folder}, .warnings = split_folder_warnings(folders)};
}

void warn_of_mixed_or_missing_files(const std::string& path, DataFiles& files) {
  if (any_named(files.paths, SplitName::kTraining) &&
      any_named(files.paths, SplitName::kValidation)) {
    files.warnings.push_back(fmt::format("{} takes both training and validation files.", path));
  }
  if (files.format == nullptr) return;
  if (const std::size_t stated = stated_shards(files.paths.front()); stated > files.paths.size()) {
    files.warnings.push_back(
        fmt::format("{} has only {} of its {} shards.", path, files.paths.size(), stated));
  }
}

}  // namespace

DataFiles find_data_files(const std::string& path, Split split) {
  const Paths paths = expand_paths(path);
  DataFiles files;
  if (std::ranges::all_of(paths, is_folder)) {
    for (const fs::path& folder : paths) {
      const DataFiles found = look_into(folder, split);
      if (!files.paths.empty() && found.format != files.format) {
        fail("{} and {} are of different formats", paths.front().native(), folder.native());
      }
      files.format = found.format;
      files.paths.insert(files.paths.end(), found.paths.begin(), found.paths.end());
      files.warnings.insert(files.warnings.end(), found.warnings.begin(), found.warnings.end());
    }
  } else {
    files = recognise_files(paths);
  }
  warn_of_mixed_or_missing_files(path, files);
  return files;
}

}  // namespace paceline
