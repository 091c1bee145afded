#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace paceline {

// The checkpoints/ of a run directory. Whatever happens, a checkpoint in it has its name only while
// it is whole, and what the user has put there stays. All but `list` are for the holder of the
// run's claim.
class CheckpointFolder {
 public:
  explicit CheckpointFolder(const std::filesystem::path& run_directory);

  // The newest first, without those that were given up.
  std::vector<std::filesystem::path> list() const;

  std::optional<std::uint64_t> newest_step() const;

  // On its disk; the largest number if that is not known.
  std::uint64_t free_bytes() const;

  // On a disk that is too full for another checkpoint, none would ever be saved again. So if
  // `free_bytes` are fewer than are `needed`, removes as many of the oldest as it takes, and
  // returns them. The newest `spared` stay, at least one, and so do all if their room would not be
  // enough.
  std::vector<std::filesystem::path> make_room(std::uint64_t free_bytes, std::uint64_t needed,
                                               int spared = 1) const;
  // The most that it could free.
  std::uint64_t room_of_oldest(int spared) const;
  // The room that the newest takes, in whole blocks, without its tables: they say little of the
  // next.
  std::uint64_t room_of_newest() const;

  // Removes the oldest but for the newest `spared`, and returns it. Empty if none could go.
  std::filesystem::path remove_oldest(int spared) const;

  // An empty folder to write a checkpoint in. A process has one at a time.
  std::filesystem::path make_draft() const;
  void discard_draft() const;
  // Names the draft after the step. If it throws, nothing has changed.
  std::filesystem::path publish_draft(std::uint64_t step) const;
  // After that: removes those that were given up, and all but the newest `keep`. If those are
  // several and share a file, whose damage would spoil them all, the newest without it stays too.
  void rotate(const std::filesystem::path& published, int keep) const;

  // Keeps the newest besides the `keep` until `unpin`, and returns it. Does nothing, and returns an
  // empty path, if there is none or one is pinned already.
  std::filesystem::path pin_newest() const;
  void unpin() const;

  // Those newer than `checkpoint`, or all if that is empty, no longer count. They stay on the disk
  // until another is published.
  void give_up_all_after(const std::filesystem::path& checkpoint) const;

  // The newest of those, or an empty path.
  std::filesystem::path newest_given_up() const;

  // Renames a damaged one, so that it is neither tried again nor kept in place of a good one.
  // Does nothing with another folder's.
  void set_aside(const std::filesystem::path& checkpoint) const;

  // Removes what a killed process left half written or half removed.
  void clear_leftovers() const;

 private:
  std::vector<std::filesystem::path> list_unpinned() const;
  void remove(const std::filesystem::path& checkpoint) const;
  void remove_given_up(const std::filesystem::path& replaced) const;

  std::filesystem::path path_;
};

// Whether `path` is meant as one checkpoint, whole or not.
bool is_checkpoint(const std::filesystem::path& path);

// The checkpoints that a user's `path` stands for, the newest first: it is one of them, a run
// directory or its checkpoints/. Throws CannotResume if there are none.
std::vector<std::filesystem::path> require_checkpoints(const std::filesystem::path& path);

// The run directory that holds `checkpoint`; empty if it lies elsewhere.
std::filesystem::path run_of(const std::filesystem::path& checkpoint);

// False unless both exist.
bool same_file(const std::filesystem::path& one, const std::filesystem::path& other);

}  // namespace paceline
