#include "worker/train/input/overlap.h"

#include <fmt/format.h>

#include <filesystem>

#include "common/base/error.h"

namespace paceline {

std::optional<std::string> check_overlap(const NamedData& training, const NamedData& validation) {
  const std::optional<std::filesystem::path> shared =
      shared_source(*training.data, *validation.data);
  const bool same = training.images == validation.images;
  if (shared && !same) {
    fail(
        "--data-train and --data-val both take {}, so validation would score images that were "
        "trained on.\n  Leave it out of one of them.",
        shared->string());
  }
  if (!same) return std::nullopt;
  std::error_code ignored;
  if (shared && std::filesystem::is_directory(validation.path, ignored) &&
      !std::filesystem::is_directory(*shared, ignored)) {
    fail(
        "{} has no files named for validation, so --data-val would take the training files, such "
        "as {}.\n  Give each flag its own files, or put 'train' and 'val' in their names. To "
        "validate on the training files, name the files and not their folder.",
        validation.path, shared->filename().string());
  }
  return fmt::format(
      "--data-val {} holds the training images, so its accuracy says nothing of new ones.",
      validation.path);
}

}  // namespace paceline
