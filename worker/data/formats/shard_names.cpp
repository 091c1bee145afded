#include "worker/data/formats/shard_names.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>

#include "common/base/error.h"
#include "common/base/text.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kShardDigits = "0123456789";
constexpr std::string_view kOf = "-of-";

SplitName split_name_of_word(std::string_view word) {
  if (word == "train" || word == "training") return SplitName::kTraining;
  if (word == "val" || word == "valid" || word == "validation" || word == "eval") {
    return SplitName::kValidation;
  }
  return word == "test" || word == "testing" ? SplitName::kTest : SplitName::kNone;
}

struct SplitWord {
  SplitName name = SplitName::kNone;
  std::string rest;
};

SplitWord find_split_word(const fs::path& path) {
  const std::string name = lower_case(path.filename());
  const auto is_letter = [](char letter) { return letter >= 'a' && letter <= 'z'; };
  SplitWord last{.rest = name};
  for (auto word = name.begin(); word != name.end();) {
    word = std::find_if(word, name.end(), is_letter);
    const auto end = std::find_if_not(word, name.end(), is_letter);
    if (const SplitName told = split_name_of_word({word, end}); told != SplitName::kNone) {
      last = {told, std::string(name.begin(), word).append(end, name.end())};
    }
    word = end;
  }
  return last;
}

// A name that is cut at a shard's number: the one before "-of-", or else its last.
struct ShardName {
  std::string before;
  std::string digits;
  std::string after;  // without the ending of a compression
  std::size_t number = 0;
  std::size_t count = 0;  // 0: not stated

  static std::optional<ShardName> of(const fs::path& path) {
    const std::string name = without_compression(path.filename());
    ShardName shard;
    std::size_t end = name.rfind(kOf);
    if (end != std::string::npos) {
      std::from_chars(&name[end + kOf.size()], name.data() + name.size(), shard.count);
    }
    if (shard.count == 0) end = name.find_last_of(kShardDigits) + 1;
    if (end == 0) return std::nullopt;
    const std::size_t begin = name.find_last_not_of(kShardDigits, end - 1) + 1;
    if (std::from_chars(&name[begin], &name[end], shard.number).ec != std::errc()) return {};
    shard.before = name.substr(0, begin);
    shard.digits = name.substr(begin, end - begin);
    shard.after = name.substr(end);
    return shard;
  }

  // What follows the count.
  std::string ending() const {
    if (count == 0) return after;
    return after.substr(std::min(after.find_first_not_of(kShardDigits, kOf.size()), after.size()));
  }
};

class ShardSet {
 public:
  ShardSet(fs::path path, ShardName name) : first_path_(std::move(path)), first_(std::move(name)) {}

  void add(const fs::path& path, const ShardName& name) {
    if (name.count != first_.count) {
      fail(
          "{} and {} are of two sets of shards, which may hold the same images.\n"
          "Give one set, by a pattern such as '{}*{}'.",
          first_path_.native(), path.native(), (path.parent_path() / name.before).native(),
          path.filename().native().substr(name.before.size() + name.digits.size()));
    }
    if (name.count > kMostShards) {
      fail("{} states {} shards, and the limit is {}", path.native(), name.count, kMostShards);
    }
    width_ = std::min(width_, name.digits.size());
    shards_.emplace(name.number, path);
  }

  void list_missing(std::vector<fs::path>& missing) const {
    const auto [from, to] = first_.count > 0 ? stated_range() : numbered_range();
    const std::string after =
        first_path_.filename().native().substr(first_.before.size() + first_.digits.size());
    for (std::size_t number = from; number < to && missing.size() < kMostShards; ++number) {
      if (shards_.contains(number)) continue;
      missing.push_back(first_path_.parent_path() /
                        fmt::format("{}{:0{}}{}", first_.before, number, width_, after));
    }
  }

 private:
  using Range = std::pair<std::size_t, std::size_t>;

  // Most writers count from 0, and some from 1.
  Range stated_range() const {
    const std::size_t from = shards_.contains(first_.count) && !shards_.contains(0) ? 1 : 0;
    if (const auto& [highest, path] = *shards_.rbegin(); highest >= from + first_.count) {
      fail(
          "{} lies beyond the {} shards that its name states.\n"
          "Move it away, or give the shards by a pattern that leaves it out.",
          path.native(), first_.count);
    }
    return {from, from + first_.count};
  }

  // Years, dates and the names of classes are numbers too. Shards are counted from 0 or 1 or have
  // zeros in front, and most of them are there.
  Range numbered_range() const {
    const std::size_t lowest = shards_.begin()->first;
    const std::size_t highest = shards_.rbegin()->first;
    const bool padded = width_ >= 3 && fmt::formatted_size("{}", lowest) < width_;
    const bool from_start = lowest == 0 || (lowest == 1 && width_ == 1);
    if (!(from_start || padded) || highest - lowest >= 2 * shards_.size()) return {};
    return {lowest, highest};
  }

  fs::path first_path_;
  ShardName first_;
  std::size_t width_ = first_.digits.size();
  std::map<std::size_t, fs::path> shards_;
};

}  // namespace

SplitName split_name_of(const fs::path& path) { return find_split_word(path).name; }

std::string name_without_split(const fs::path& path) { return find_split_word(path).rest; }

fs::path without_compression(fs::path path) {
  constexpr std::array kEndings = {".gz", ".gzip", ".zst", ".xz", ".bz2", ".lz4", ".zz", ".zlib"};
  const std::string ending = lower_case(path.extension());
  if (ending == ".tgz") return path.replace_extension(".tar");
  return std::ranges::count(kEndings, ending) > 0 ? path.replace_extension() : path;
}

bool states_shard_count(const fs::path& path) {
  const std::optional<ShardName> name = ShardName::of(path);
  return name && name->count > 0;
}

std::vector<fs::path> missing_shards(const std::vector<fs::path>& paths) {
  std::map<std::tuple<fs::path, std::string, std::string, bool>, ShardSet> sets;
  for (const fs::path& path : paths) {
    const std::optional<ShardName> name = ShardName::of(path);
    if (!name) continue;
    const std::tuple key(path.parent_path(), name->before, name->ending(), name->count > 0);
    sets.try_emplace(key, path, *name).first->second.add(path, *name);
  }
  std::vector<fs::path> missing;
  for (const auto& [key, set] : sets) set.list_missing(missing);
  return missing;
}

}  // namespace paceline
