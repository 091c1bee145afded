#include "common/files/small_file.h"

#include <fcntl.h>

#include <array>

#include "common/base/error.h"
#include "common/base/file_descriptor.h"
#include "common/base/units.h"

namespace paceline {

std::string read_small_file(const std::filesystem::path& path, std::size_t limit,
                            std::string_view what) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_errno("cannot read {} {}", what, path.string());
  std::string bytes;
  for (std::array<char, 1 << 16> block{}; bytes.size() <= limit;) {
    const ssize_t size = ::read(file.get(), block.data(), block.size());
    if (size == 0) return bytes;
    if (size < 0 && errno != EINTR) fail_errno("cannot read {} {}", what, path.string());
    if (size > 0) bytes.append(block.data(), size);
  }
  fail("{} {} is larger than {}", what, path.string(), format_bytes(limit));
}

}  // namespace paceline
