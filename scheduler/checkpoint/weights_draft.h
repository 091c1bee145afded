#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/file_descriptor.h"
#include "common/run/run_disk.h"

namespace paceline {

// Some bytes of a file. They stay valid while a copy of `owner` lives.
struct FilePiece {
  std::uint64_t offset = 0;
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

template <typename Values>
FilePiece piece_of(std::uint64_t offset, Values values) {
  const auto owner = std::make_shared<const Values>(std::move(values));
  return {offset, std::as_bytes(std::span(*owner)), owner};
}

// A run's final weights on their way to the disk, under a hidden name. Every call waits for a disk
// that is full or away, as RunDisk does. If that is in vain, the file goes to a new folder on some
// other disk, and if none has room, the wait goes on for as long as the file is wanted. Calls throw
// Error only then, or for a fault that will not pass. For one thread at a time.
class WeightsDraft {
 public:
  // Where to try, in order: the working directory, the home directory, and temporary folders.
  static std::vector<std::filesystem::path> usual_refuges();
  // Removes the drafts that a killed scheduler has left.
  static void remove_leftovers(const std::filesystem::path& run);

  // The file will have at least `size` bytes.
  WeightsDraft(std::shared_ptr<RunDisk> disk, std::uint64_t size, std::function<bool()> wanted,
               std::vector<std::filesystem::path> refuges = usual_refuges());
  WeightsDraft(const WeightsDraft&) = delete;
  WeightsDraft& operator=(const WeightsDraft&) = delete;
  // Removes the file, unless it has been named.
  ~WeightsDraft();

  // Keeps the piece until it is safely on the disk, and so some 32 MiB at most.
  void write(FilePiece piece);
  void sync();

  // A path by which to read the file after `sync`, whatever becomes of its folder.
  std::filesystem::path contents() const;

  using Rename = std::function<void(const std::filesystem::path& to)>;
  // Lets `save`, which must bear repeating, give the file its name within the run directory. If the
  // directory is of no use, the file is named elsewhere, and `description` is put beside it. Then
  // this throws an Error that says where.
  void publish(const std::function<void(const std::filesystem::path& run, const Rename&)>& save,
               const std::string& description);

 private:
  struct File;

  void bring_up_to_date(bool durably);
  void write_in(const std::filesystem::path& folder, bool durably);
  void move_to(const std::filesystem::path& folder);
  void rename(const std::filesystem::path& folder, const std::filesystem::path& to);
  bool take_refuge(const std::exception& cause, const RunDisk::Write& write);

  std::shared_ptr<RunDisk> disk_;
  std::uint64_t size_;
  std::function<bool()> wanted_;
  std::vector<std::filesystem::path> refuges_;
  std::unique_ptr<File> file_;
  std::filesystem::path refuge_;  // that holds the file, if any
  bool has_synced_ = false;       // so some of it is nowhere but in the file
  std::vector<FilePiece> unsynced_;
  std::uint64_t unsynced_bytes_ = 0;
  std::size_t written_ = 0;  // of those pieces
  bool despaired_ = false;   // aloud
};

}  // namespace paceline
