#include "common/run/checkpoint_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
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
#include "common/run/run_directory.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step-";
constexpr std::string_view kTemporaryPrefix = ".unfinished-";
constexpr const char* kGivenUpFile = ".given-up";  // a name to a line

std::string name_of_step(std::uint64_t step) { return fmt::format("{}{:08}", kPrefix, step); }

std::optional<std::uint64_t> step_of(const std::string& name) {
  if (!name.starts_with(kPrefix)) return std::nullopt;
  std::uint64_t step = 0;
  std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), step);
  return name == name_of_step(step) ? std::optional(step) : std::nullopt;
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

std::set<std::string> given_up_in(const fs::path& folder) {
  std::set<std::string> names;
  std::ifstream file(folder / kGivenUpFile);
  for (std::string name; std::getline(file, name);) {
    if (step_of(name)) names.insert(name);
  }
  return names;
}

std::vector<fs::path> checkpoints_in(const fs::path& folder) {
  const std::set<std::string> given_up = given_up_in(folder);
  std::map<std::uint64_t, fs::path, std::greater<>> by_step;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    if (const auto step = step_of(name); step && !given_up.contains(name)) by_step[*step] = entry;
  }
  std::vector<fs::path> checkpoints;
  for (const auto& [step, path] : by_step) checkpoints.push_back(path);
  return checkpoints;
}

fs::path without_slash(const fs::path& path) {
  return path.has_filename() ? path : path.parent_path();
}

fs::path temporary_in(const fs::path& folder, std::string_view purpose) {
  return folder / fmt::format("{}{}-{}", kTemporaryPrefix, purpose, ::getpid());
}

// Afterwards `draft` is gone, or holds what had the name before.
void move_into_place(const fs::path& draft, const fs::path& target) {
  if (std::rename(draft.c_str(), target.c_str()) == 0) return;
  if (errno == ENOTEMPTY || errno == EEXIST) {
    if (::renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, target.c_str(), RENAME_EXCHANGE) == 0)
      return;
    // NFS cannot swap two names. Meanwhile the old one has a name that a user can find.
    const fs::path old = target.string() + ".old";
    std::error_code ignored;
    fs::remove_all(old, ignored);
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

std::vector<fs::path> CheckpointFolder::make_room(std::uint64_t free_bytes) const {
  const std::vector<fs::path> kept = list();
  if (kept.size() < 2) return {};
  const std::uint64_t needed = room_taken_by(kept.front());
  std::vector<fs::path> doomed;
  for (std::size_t place = kept.size() - 1; place > 0 && free_bytes < needed; --place) {
    free_bytes += room_taken_by(kept[place]);
    doomed.push_back(kept[place]);
  }
  if (free_bytes < needed) return {};
  for (const fs::path& checkpoint : doomed) remove(checkpoint);
  return doomed;
}

fs::path CheckpointFolder::publish(std::uint64_t step, int keep,
                                   const std::function<void(const fs::path&)>& write) const {
  fs::path target = path_ / name_of_step(step);
  const fs::path draft = temporary_in(path_, "writing");
  std::error_code error;
  fs::remove_all(draft, error);
  if (fs::create_directory(path_, error)) sync_folder(path_.parent_path());
  if (!error) fs::create_directory(draft, error);
  if (error) fail("cannot write to {}: {}", path_.string(), error.message());
  try {
    write(draft);
    move_into_place(draft, target);
  } catch (...) {
    fs::remove_all(draft, error);
    throw;
  }
  sync_folder(path_);
  fs::remove_all(draft, error);

  if (const std::set<std::string> given_up = given_up_in(path_); !given_up.empty()) {
    for (const std::string& name : given_up) {
      if (name != target.filename()) remove(path_ / name);
    }
    sync_folder(path_);
    fs::remove(path_ / kGivenUpFile, error);
    sync_folder(path_);
  }
  const std::vector<fs::path> kept = list();
  for (std::size_t place = keep; place < kept.size(); ++place) {
    if (kept[place] != target) remove(kept[place]);
  }
  return target;
}

void CheckpointFolder::remove(const fs::path& checkpoint) const {
  const fs::path doomed = temporary_in(path_, "removing");
  std::error_code ignored;
  fs::rename(checkpoint, doomed, ignored);
  fs::remove_all(doomed, ignored);
}

void CheckpointFolder::give_up_all_after(const fs::path& checkpoint) const {
  const std::optional<std::uint64_t> last = step_of(checkpoint.filename());
  std::set<std::string> names = given_up_in(path_);
  const std::set<std::string> before = names;
  for (const fs::path& kept : list()) {
    if (step_of(kept.filename()) > last) names.insert(kept.filename());
  }
  if (names == before) return;
  std::string text;
  for (const std::string& name : names) text += name + "\n";
  write_file_atomically(path_ / kGivenUpFile, text);
}

fs::path CheckpointFolder::newest_given_up() const {
  const std::set<std::string> names = given_up_in(path_);
  return names.empty() ? fs::path() : path_ / *names.rbegin();
}

void CheckpointFolder::set_aside(const fs::path& checkpoint) const {
  if (!same_file(checkpoint.parent_path(), path_)) return;
  const fs::path aside = checkpoint.string() + ".damaged";
  std::error_code ignored;
  fs::remove_all(aside, ignored);
  fs::rename(checkpoint, aside, ignored);
}

void CheckpointFolder::clear_leftovers() const {
  std::error_code ignored;
  for (const fs::path& entry : entries_of(path_)) {
    if (entry.filename().string().starts_with(kTemporaryPrefix)) fs::remove_all(entry, ignored);
  }
}

std::uint64_t room_taken_by(const fs::path& checkpoint) {
  constexpr std::uint64_t kBlock = 4096;
  std::uint64_t bytes = 0;
  for (const fs::path& file : entries_of(checkpoint)) {
    std::error_code error;
    const std::uint64_t size = fs::file_size(file, error);
    if (!error) bytes += (size + kBlock - 1) / kBlock * kBlock;
  }
  return bytes;
}

bool is_checkpoint(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path / kManifestFile, ignored) ||
         (step_of(without_slash(path).filename()) && fs::is_directory(path, ignored) &&
          !fs::exists(path / kCheckpointFolder, ignored));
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
  } else if (fs::exists(path / kWeightsFile, error)) {
    advice = fmt::format("\n  --init-from {} starts a new run from its weights.",
                         (path / kWeightsFile).string());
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
