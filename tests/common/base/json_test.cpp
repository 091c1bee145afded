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

TEST_CASE("an object is read up to 10000 fields and refused where that would take long") {
  const auto object = [](int fields) {
    std::string text = R"({"text":"\":{")";
    for (int field = 1; field < fields; ++field) text += ",\"" + std::to_string(field) + "\":0";
    return text + "}";
  };
  CHECK(parse_json(object(10'000)).size() == 10'000);
  CHECK_THROWS_WITH(parse_json(object(20'000)), Says("too many fields"));
  CHECK(try_parse_json("[" + object(10'000) + "," + object(10'000) + "]").is_discarded());
}

}  // namespace
}  // namespace paceline::test
