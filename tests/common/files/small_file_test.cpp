#include "common/files/small_file.h"

#include <fstream>

#include "common/base/error.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

TEST_CASE("a small file is read whole up to its limit and the limit itself costs no memory") {
  const std::size_t size = GENERATE(1, 65'536, 200'001);
  const TempDir dir;
  const std::string content = std::string(size - 1, 'a') + 'z';
  std::ofstream(dir / "file") << content;
  CHECK(read_small_file(dir / "file", size, "the file") == content);
  CHECK(read_small_file(dir / "file", std::size_t{1} << 60, "the file") == content);
  CHECK_THROWS_AS(read_small_file(dir / "file", size - 1, "the file"), Error);
}

}  // namespace
}  // namespace paceline::test
