#include "common/files/atomic_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "common/base/error.h"

namespace paceline {

AtomicFile::AtomicFile(std::filesystem::path path, std::string_view draft)
    : path_(std::move(path)) {
  static std::atomic<unsigned> serial;
  // A name may be taken by what a killed process left, or by a process on another host.
  do {
    temporary_ = path_.parent_path() / fmt::format("{}-{}-{}.tmp", draft, ::getpid(), serial++);
    file_ =
        FileDescriptor(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  } while (!file_ && errno == EEXIST);
  if (!file_) fail_errno("cannot write {}", path_.native());
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  invariant(static_cast<bool>(file_), "a file was written after its commit");
  while (!bytes.empty()) {
    const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_errno("cannot write {}", path_.native());
    bytes = bytes.subspan(written);
  }
}

void AtomicFile::sync() {
  if (::fsync(file_.get()) != 0) fail_errno("cannot write {}", path_.native());
}

void AtomicFile::commit() {
  invariant(static_cast<bool>(file_), "a file was committed twice");
  sync();
  if (::close(file_.release()) != 0 || std::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_errno("cannot write {}", path_.native());
  }
  temporary_.clear();
  sync_folder(path_.has_parent_path() ? path_.parent_path() : ".");
}

void AtomicFile::commit_as(std::filesystem::path path) {
  path_ = std::move(path);
  commit();
}

void remove_drafts(const std::filesystem::path& folder, std::string_view draft) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.starts_with(draft) && name.ends_with(".tmp")) ::unlink(entry->path().c_str());
  }
}

void sync_folder(const std::filesystem::path& path) {
  const FileDescriptor folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
}

void write_file_atomically(const std::filesystem::path& path, std::string_view content) {
  AtomicFile file(path);
  file.write(std::as_bytes(std::span(content)));
  file.commit();
}

}  // namespace paceline
