#include "common/files/atomic_file.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

std::string content_of(const std::filesystem::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

auto files_in(const TempDir& dir) {
  return std::distance(std::filesystem::directory_iterator(dir.path()), {});
}

std::span<const std::byte> bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

// While it lives, writing beyond `limit` bytes fails as it would on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t limit) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit lowered{limit, before_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &lowered);
  }
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

TEST_CASE("the old content stays until the commit") {
  const TempDir dir;
  write_file_atomically(dir / "a", "old");
  AtomicFile file(dir / "a");
  file.write(bytes("new "));
  file.write(bytes("text"));
  CHECK(content_of(dir / "a") == "old");
  file.commit();
  CHECK(content_of(dir / "a") == "new text");
  CHECK(files_in(dir) == 1);
}

TEST_CASE("a file that is not committed leaves nothing behind") {
  const TempDir dir;
  AtomicFile(dir / "a").write(bytes("text"));
  CHECK(files_in(dir) == 0);
}

TEST_CASE("two writers of one path do not mix their bytes") {
  const TempDir dir;
  AtomicFile first(dir / "a");
  first.write(bytes("first"));
  write_file_atomically(dir / "a", "the second");
  first.commit();
  CHECK(content_of(dir / "a") == "first");
}

TEST_CASE("a failed write names the file and keeps the old content") {
  const TempDir dir;
  write_file_atomically(dir / "a", "old");
  const auto write_too_much = [&] {
    const FileSizeLimit limit(100);
    write_file_atomically(dir / "a", std::string(200, 'x'));
  };
  CHECK_THROWS_WITH(write_too_much(), Says("/a: File too large"));
  CHECK(content_of(dir / "a") == "old");
  CHECK(files_in(dir) == 1);
  CHECK_THROWS_WITH(AtomicFile(dir / "absent/b"), Says("absent/b: No such file"));
}

}  // namespace
}  // namespace paceline::test
