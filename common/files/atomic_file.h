#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string_view>

#include "common/base/file_descriptor.h"

namespace paceline {

// A file that appears whole or not at all, also across a crash. Until commit() returns, whatever
// was at the path stays as it was. Every failure is an Error that names the path.
class AtomicFile {
 public:
  // The folder must exist. Until the commit, the file has a name there that starts with `draft`.
  explicit AtomicFile(std::filesystem::path path, std::string_view draft = ".paceline");
  // Removes what was written, unless it was committed.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  // Appends, without buffering.
  void write(std::span<const std::byte> bytes);

  // Waits until what was written is on the disk, which may only now turn out to be full.
  void sync();

  // Syncs the content to the disk and moves it to the path. Call it once, last.
  void commit();
  // The same, for another path on the same file system.
  void commit_as(std::filesystem::path path);

  // Where the content lies until the commit.
  const std::filesystem::path& draft() const { return temporary_; }

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;  // empty once committed
  FileDescriptor file_;
};

void write_file_atomically(const std::filesystem::path& path, std::string_view content);

// Removes what killed processes have left of files that began under the name `draft`.
void remove_drafts(const std::filesystem::path& folder, std::string_view draft);

// Makes the names in a folder durable. Some file systems cannot, and what the names stand for is
// whole either way, so a failure is not reported.
void sync_folder(const std::filesystem::path& path);

}  // namespace paceline
