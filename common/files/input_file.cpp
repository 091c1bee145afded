#include "common/files/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/error.h"

namespace paceline {

InputFile::InputFile(std::filesystem::path path)
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    : path_(std::move(path)), file_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status = {};
  if (!file_ || ::fstat(file_.get(), &status) != 0) fail_errno("cannot open {}", path_.native());
  if (S_ISDIR(status.st_mode)) fail("{} is a folder, not a file", path_.native());
  if (!S_ISREG(status.st_mode)) fail("{} is a pipe or a device, not a file", path_.native());
  size_ = status.st_size;
}

std::size_t InputFile::read_some(std::uint64_t offset, std::span<std::byte> to) const {
  std::size_t done = 0;
  while (done < to.size() && offset + done < size_) {
    const ssize_t count =
        ::pread(file_.get(), to.data() + done, to.size() - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count > 0) {
      done += count;
    } else if (errno != EINTR) {
      fail_errno("cannot read {} at byte {}", path_.native(), offset + done);
    }
  }
  return done;
}

void InputFile::read(std::uint64_t offset, std::span<std::byte> to) const {
  if (read_some(offset, to) != to.size()) {
    fail("{} is cut short: it lacks some of the {} bytes from byte {} on", path_.native(),
         to.size(), offset);
  }
}

}  // namespace paceline
