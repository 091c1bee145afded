#pragma once

// Which part of a data set a file or a folder is named for.

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

enum class SplitName : std::uint8_t { kNone, kTraining, kValidation, kTest };

// `word` is in lower case.
SplitName split_name_of_word(std::string_view word);

// By the last word of the name that tells one, as in train-00001-of-01024 or cifar10_val.rec.
SplitName split_name_of(const std::filesystem::path& path);

bool any_named(const std::vector<std::filesystem::path>& paths, SplitName name);

// Those of `paths` that are named for the split, or else for none. Empty if all are for another.
std::vector<std::filesystem::path> for_split(const std::vector<std::filesystem::path>& paths,
                                             Split split);

}  // namespace paceline
