#include "common/files/small_file.h"

#include <fcntl.h>
#include <iconv.h>

#include "common/base/error.h"
#include "common/base/file_descriptor.h"
#include "common/base/units.h"

namespace paceline {

std::string read_small_file(const std::filesystem::path& path, std::size_t limit,
                            std::string_view what) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail_errno("cannot read {} {}", what, path.string());
  std::string bytes(limit + 1, '\0');
  for (std::size_t filled = 0; filled <= limit;) {
    const ssize_t size = ::read(file.get(), &bytes[filled], bytes.size() - filled);
    if (size == 0) return bytes.substr(0, filled);
    if (size < 0 && errno != EINTR) fail_errno("cannot read {} {}", what, path.string());
    if (size > 0) filled += size;
  }
  fail("{} {} is larger than {}", what, path.string(), format_bytes(limit));
}

std::string plain_text(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string(bytes.substr(3));
  std::string stored(bytes);
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return stored;
  iconv_t converter = ::iconv_open("UTF-8", bytes.front() == '\xFF' ? "UTF-16LE" : "UTF-16BE");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) fail_errno("cannot read UTF-16");
  std::string text(2 * bytes.size(), '\0');
  char* from = &stored[2];
  char* to = text.data();
  std::size_t unread = stored.size() - 2;
  std::size_t room = text.size();
  ::iconv(converter, &from, &unread, &to, &room);
  ::iconv_close(converter);
  text.resize(text.size() - room);
  return unread == 0 ? text : stored;
}

}  // namespace paceline
