#pragma once

// What the names of data files tell: the split that they are for, and the set that they belong to.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace paceline {

enum class SplitName : std::uint8_t { kNone, kTraining, kValidation, kTest };

// By the last word of the name that tells one, as in train-00001-of-01024 or cifar10_val.rec.
SplitName split_name_of(const std::filesystem::path& path);

// The name without that word, in lower case: empty for train, and "seg_" for seg_train.
std::string name_without_split(const std::filesystem::path& path);

// Without an ending such as .gz or .zst. A .tgz becomes a .tar.
std::filesystem::path without_compression(std::filesystem::path path);

// No set has more shards than this.
inline constexpr std::size_t kMostShards = 100'000;

// Whether the name has a number, "-of-" and a count.
bool states_shard_count(const std::filesystem::path& path);

// The shards that the names of `paths` call for, and that are not among them: all of a set that
// states its count, and the holes in one that is only numbered. Throws Error for a shard beyond
// its set's count, and for two sets of one name.
std::vector<std::filesystem::path> missing_shards(const std::vector<std::filesystem::path>& paths);

}  // namespace paceline
