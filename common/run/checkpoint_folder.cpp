#include "common/run/checkpoint_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>
#include <fstream>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/program/checkpoint_options.h"
#include "common/run/checkpoint_manifest.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
// For a checkpoint whose usual name the user has taken.
constexpr std::string_view kSpareSuffix = "-paceline";
constexpr std::string_view kWriting = ".unfinished-writing-";
constexpr std::string_view kRemoving = ".unfinished-removing-";
// These two have a checkpoint's name on each line.
constexpr const char* kGivenUpFile = ".given-up";
constexpr const char* kPinnedFile = ".pinned";
constexpr std::array kParts{kOptimizerFile, kResidualsFile, kModelFile,   kProgramFile,
                            kHistoryFile,   kKeysFile,      kWeightsFile, kManifestFile};

std::string name_of_step(std::uint64_t step) { return fmt::format("{}{:08}", kPrefix, step); }

std::optional<std::uint64_t> step_of(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  std::uint64_t step = 0;
  std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
  std::string usual = name_of_step(step);
  return name == usual || name == usual.append(kSpareSuffix) ? std::optional(step) : std::nullopt;
}

// A folder that is there and cannot be read must not pass for an empty one.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  if (error && error != std::errc::no_such_file_or_directory &&
      error != std::errc::not_a_directory) {
    fail("cannot read {}: {}", folder.string(), error.message());
  }
  return entries;
}

std::set<std::string> names_listed_in(const fs::path& path) {
  std::set<std::string> names;
  std::ifstream file(path);
  if (!file && (errno == ENOENT || errno == ENOTDIR)) return names;
  for (std::string name; std::getline(file, name);) {
    if (step_of(name)) names.insert(name);
  }
  if (!file.eof()) fail_errno("cannot read {}", path.string());
  return names;
}

void write_names(const fs::path& path, const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += name + "\n";
  write_file_atomically(path, text);
}

std::set<std::string> given_up_in(const fs::path& folder) {
  return names_listed_in(folder / kGivenUpFile);
}

// Whole or not. A script may name its own folders as we do. Nothing if it cannot be read.
std::optional<bool> is_own_checkpoint(const fs::path& path) try {
  if (fs::is_symlink(path) && !fs::exists(path)) return std::nullopt;
  return is_own(path / kManifestFile, kManifestFile) || is_own(path / kWeightsFile, kWeightsFile) ||
         (fs::exists(path / kProgramFile) && fs::exists(path / kHistoryFile));
} catch (const std::exception&) {
  return std::nullopt;
}

// The names that are a checkpoint's own, with the manifest last. Only that tells the program's
// states, and the tables, from the user's files.
std::vector<std::string> parts_of(const fs::path& checkpoint) {
  std::vector<std::string> names;
  for (const fs::path& file : entries_of(checkpoint)) {
    const std::string name = file.filename();
    if (name.starts_with(kStatePrefix) || name.starts_with(kTablesPrefix)) names.push_back(name);
  }
  try {
    const Manifest manifest = names.empty() ? Manifest() : read_manifest(checkpoint);
    std::erase_if(names, [&](const std::string& name) { return !manifest.files.contains(name); });
  } catch (const Error&) {
    names.clear();
  }
  names.insert(names.end(), kParts.begin(), kParts.end());
  return names;
}

// Whether it is a checkpoint of ours, and nothing else would go with it.
bool may_go_whole(const fs::path& path) {
  if (fs::is_symlink(path) || is_own_checkpoint(path) != true) return false;
  const std::vector<std::string> parts = parts_of(path);
  return std::ranges::all_of(entries_of(path), [&](const fs::path& file) {
    return std::ranges::find(parts, file.filename().string()) != parts.end();
  });
}

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  const std::set<std::string> given_up = given_up_in(folder);
  std::map<std::pair<std::uint64_t, std::string>, fs::path, std::greater<>> by_step;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    const auto step = step_of(name);
    // One that cannot be read must not be passed over for an older one.
    if (step && !given_up.contains(name) && is_own_checkpoint(entry).value_or(true))
      by_step[{*step, name}] = entry;
  }
  std::vector<fs::path> checkpoints;
  for (const auto& [step, path] : by_step) checkpoints.push_back(path);
  return checkpoints;
}

fs::path place_checkpoint(const fs::path& folder, std::uint64_t step) {
  for (const std::string_view suffix : {std::string_view(), kSpareSuffix}) {
    fs::path path = folder / name_of_step(step).append(suffix);
    std::error_code ignored;
    if (!fs::exists(fs::symlink_status(path, ignored)) || may_go_whole(path)) return path;
  }
  fail("{} holds files that are not Paceline's", (folder / name_of_step(step)).string());
}

fs::path without_slash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

fs::path temporary_in(const fs::path& folder, std::string_view prefix) {
  return folder / fmt::format("{}{}", prefix, ::getpid());
}

// Afterwards `draft` is gone, or holds what had the name before.
void move_into_place(const fs::path& draft, const fs::path& target) {
  if (std::rename(draft.c_str(), target.c_str()) == 0) return;
  if (errno == ENOTEMPTY || errno == EEXIST) {
    if (::renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0)
      return;
    // NFS cannot swap two names. Meanwhile the old one has a name that a user can find.
    const fs::path old = unused_name(target.string() + ".old");
    std::error_code ignored;
    if (std::rename(target.c_str(), old.c_str()) == 0) {
      const int result = std::rename(draft.c_str(), target.c_str());
      const int cause = errno;
      fs::rename(old, result == 0 ? draft : target, ignored);
      if (result == 0) return;
      errno = cause;
    }
  }
  fail_errno("cannot write {}", target.string());
}

// As a disk stores them.
std::uint64_t in_whole_blocks(std::uint64_t bytes) {
  constexpr std::uint64_t kBlock = 4096;
  return (bytes + kBlock - 1) / kBlock * kBlock;
}

// A file frees its room only with its last link. `links_gone` counts those by inode.
std::uint64_t room_freed_by(const fs::path& checkpoint, std::map<ino_t, nlink_t>& links_gone) {
  std::uint64_t bytes = 0;
  for (const fs::path& file : entries_of(checkpoint)) {
    struct stat status {};
    if (::lstat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    if (++links_gone[status.st_ino] == status.st_nlink) bytes += in_whole_blocks(status.st_size);
  }
  return bytes;
}

}  // namespace

CheckpointFolder::CheckpointFolder(const fs::path& run_directory)
    : path_(run_directory / kCheckpointFolder) {}

std::vector<fs::path> CheckpointFolder::list() const { return checkpoints_in(path_); }

std::optional<std::uint64_t> CheckpointFolder::newest_step() const {
  const std::vector<fs::path> kept = list();
  return kept.empty() ? std::nullopt : step_of(kept.front().filename());
}

std::uint64_t CheckpointFolder::free_bytes() const {
  std::error_code error;
  const fs::space_info disk = fs::space(path_, error);
  // Some network file systems report zeros. Root may also use the blocks that are kept back.
  if (error || disk.capacity == 0) return std::numeric_limits<std::uint64_t>::max();
  return ::geteuid() == 0 ? disk.free : disk.available;
}

std::uint64_t CheckpointFolder::room_of_newest() const {
  const std::vector<fs::path> kept = list_unpinned();
  if (kept.empty()) return 0;
  std::uint64_t bytes = 0;
  for (const fs::path& file : entries_of(kept.front())) {
    std::error_code error;
    const std::uint64_t size = fs::file_size(file, error);
    if (!error && !file.filename().string().starts_with(kTablesPrefix))
      bytes += in_whole_blocks(size);
  }
  return bytes;
}

std::uint64_t CheckpointFolder::room_of_oldest(int spared) const {
  const std::vector<fs::path> kept = list_unpinned();
  std::map<ino_t, nlink_t> links_gone;
  std::uint64_t bytes = 0;
  for (std::size_t place = std::max(spared, 1); place < kept.size(); ++place) {
    if (!fs::is_symlink(kept[place])) bytes += room_freed_by(kept[place], links_gone);
  }
  return bytes;
}

std::vector<fs::path> CheckpointFolder::make_room(std::uint64_t free_bytes, std::uint64_t needed,
                                                  int spared) const {
  const std::vector<fs::path> kept = list_unpinned();
  std::map<ino_t, nlink_t> links_gone;
  std::vector<fs::path> doomed;
  for (auto place = std::ssize(kept) - 1; place >= std::max(spared, 1) && free_bytes < needed;
       --place) {
    if (fs::is_symlink(kept[place])) continue;
    free_bytes += room_freed_by(kept[place], links_gone);
    doomed.push_back(kept[place]);
  }
  if (free_bytes < needed) return {};
  for (const fs::path& checkpoint : doomed) remove(checkpoint);
  return doomed;
}

fs::path CheckpointFolder::remove_oldest(int spared) const {
  const std::vector<fs::path> kept = list_unpinned();
  for (auto place = std::ssize(kept) - 1; place >= std::max(spared, 1); --place) {
    // One that lies on another disk makes no room here.
    if (identity_of(kept[place]).device != identity_of(path_.parent_path()).device) continue;
    remove(kept[place]);
    if (is_own_checkpoint(kept[place]) == false) return kept[place];
  }
  return {};
}

fs::path CheckpointFolder::make_draft() const {
  discard_draft();
  fs::path draft = temporary_in(path_, kWriting);
  std::error_code error;
  if (fs::create_directory(path_, error)) sync_folder(path_.parent_path());
  if (!error) fs::create_directory(draft, error);
  errno = error.value();
  if (error) fail_errno("cannot write to {}", path_.string());
  return draft;
}

void CheckpointFolder::discard_draft() const {
  std::error_code ignored;
  fs::remove_all(temporary_in(path_, kWriting), ignored);
}

fs::path CheckpointFolder::publish_draft(std::uint64_t step) const {
  fs::path target = place_checkpoint(path_, step);
  move_into_place(temporary_in(path_, kWriting), target);
  sync_folder(path_);
  discard_draft();
  return target;
}

void CheckpointFolder::rotate(const fs::path& published, int keep) const {
  const fs::path target = path_ / published.filename();
  remove_given_up(target);
  const std::vector<fs::path> kept = list_unpinned();
  const auto apart = std::ranges::find_if(kept, [&](const fs::path& checkpoint) {
    return !same_file(checkpoint / table_file_name(0), target / table_file_name(0));
  });
  const fs::path fallback = keep > 1 && apart != kept.end() ? *apart : fs::path();
  for (std::size_t place = keep; place < kept.size(); ++place) {
    if (kept[place] != target && kept[place] != fallback) remove(kept[place]);
  }
}

void CheckpointFolder::remove_given_up(const fs::path& replaced) const {
  std::set<std::string> names = given_up_in(path_);
  if (names.empty()) return;
  for (const std::string& name : names_listed_in(path_ / kPinnedFile)) {
    if (names.contains(name)) unpin();
  }
  names.erase(replaced.filename());
  for (const std::string& name : names) remove(path_ / name);
  sync_folder(path_);
  // What could not be removed must not count again.
  std::erase_if(names, [&](const auto& name) { return is_own_checkpoint(path_ / name) == false; });
  if (!names.empty()) return write_names(path_ / kGivenUpFile, names);
  std::error_code ignored;
  fs::remove(path_ / kGivenUpFile, ignored);
  sync_folder(path_);
}

void CheckpointFolder::remove(const fs::path& checkpoint) const {
  std::error_code ignored;
  if (may_go_whole(checkpoint)) {
    const fs::path doomed = temporary_in(path_, kRemoving);
    fs::rename(checkpoint, doomed, ignored);
    fs::remove_all(doomed, ignored);
  } else if (!fs::is_symlink(checkpoint) && is_own_checkpoint(checkpoint) == true) {
    for (const std::string& part : parts_of(checkpoint)) fs::remove(checkpoint / part, ignored);
  }
}

std::vector<fs::path> CheckpointFolder::list_unpinned() const {
  std::vector<fs::path> kept = list();
  for (const std::string& name : names_listed_in(path_ / kPinnedFile))
    std::erase(kept, path_ / name);
  return kept;
}

fs::path CheckpointFolder::pin_newest() const {
  const std::vector<fs::path> kept = list();
  if (kept.empty() || list_unpinned().size() < kept.size()) return {};
  write_names(path_ / kPinnedFile, {kept.front().filename()});
  return kept.front();
}

void CheckpointFolder::unpin() const {
  std::error_code ignored;
  fs::remove(path_ / kPinnedFile, ignored);
}

void CheckpointFolder::give_up_all_after(const fs::path& checkpoint) const {
  // It may be a link such as `latest`.
  std::error_code ignored;
  std::optional<std::uint64_t> last = step_of(checkpoint.filename());
  if (!last) last = step_of(fs::canonical(checkpoint, ignored).filename());
  std::set<std::string> names = given_up_in(path_);
  const std::set<std::string> before = names;
  for (const fs::path& kept : list()) {
    if (step_of(kept.filename()) > last) names.insert(kept.filename());
  }
  if (names != before) write_names(path_ / kGivenUpFile, names);
}

fs::path CheckpointFolder::newest_given_up() const {
  const std::set<std::string> names = given_up_in(path_);
  return names.empty() ? fs::path() : path_ / *names.rbegin();
}

void CheckpointFolder::set_aside(const fs::path& checkpoint) const {
  if (!same_file(checkpoint.parent_path(), path_)) return;
  std::error_code ignored;
  fs::rename(checkpoint, unused_name(checkpoint.string() + ".damaged"), ignored);
}

void CheckpointFolder::clear_leftovers() const {
  std::error_code ignored;
  for (const fs::path& entry : entries_of(path_)) {
    const std::string name = entry.filename();
    if (name.starts_with(kWriting) || name.starts_with(kRemoving)) fs::remove_all(entry, ignored);
  }
}

bool is_checkpoint(const fs::path& path) {
  std::error_code ignored;
  return !fs::exists(path / kCheckpointFolder, ignored) &&
         (fs::exists(path / kManifestFile, ignored) ||
          (step_of(without_slash(path).filename()) && fs::is_directory(path, ignored)));
}

std::vector<fs::path> require_checkpoints(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) {
    fail<CannotResume>("cannot resume {}: {}", path.string(),
                       error ? error.message()
                             : "it is a file, and not a run directory or a checkpoint.\n  "
                               "--init-from takes a file of weights.");
  }
  if (is_checkpoint(path)) return {without_slash(path)};
  const fs::path folder =
      fs::exists(path / kCheckpointFolder, error) ? path / kCheckpointFolder : path;
  std::vector<fs::path> checkpoints = checkpoints_in(folder);
  if (!checkpoints.empty()) return checkpoints;
  std::string advice;
  if (const std::set<std::string> given_up = given_up_in(folder); !given_up.empty()) {
    advice = fmt::format(
        "\n  Those of an earlier run were given up by --overwrite. To resume that, name {}.",
        (folder / *given_up.rbegin()).string());
  } else if (const fs::path model = find_run_file(path, kWeightsFile); fs::exists(model, error)) {
    advice = fmt::format("\n  --init-from {} starts a new run from its weights.", model.string());
  }
  fail<CannotResume>("cannot resume {}: it holds no checkpoint.{}", path.string(), advice);
}

fs::path run_of(const fs::path& checkpoint) {
  if (checkpoint.empty()) return {};
  fs::path folder = checkpoint.parent_path();
  std::error_code ignored;
  if (folder.filename() != kCheckpointFolder)
    folder = fs::canonical(checkpoint, ignored).parent_path();
  if (folder.filename() != kCheckpointFolder) return {};
  return folder.has_parent_path() ? folder.parent_path() : ".";
}

bool same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

}  // namespace paceline
