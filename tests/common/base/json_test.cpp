#include "common/base/json.h"

#include <fstream>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

TEST_CASE("a file of JSON is read unless it is absent or too large or too deep") {
  const TempDir directory;
  const auto read = [&](const std::string& text) {
    std::ofstream(directory / "file") << text;
    return read_json(directory / "file");
  };
  CHECK(read("[7," + std::string(200'000, ' ') + "8]").size() == 2);
  CHECK(read("7" + std::string(64 << 20, ' ')).is_discarded());
  CHECK(read(std::string(100'000, '[') + std::string(100'000, ']')).is_discarded());
  CHECK(read_json(directory / "absent").is_discarded());
  CHECK(read_json(directory.path()).is_discarded());
  CHECK(read_json("/dev/zero").is_discarded());
}

}  // namespace
}  // namespace paceline::test
