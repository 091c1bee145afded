#include "common/base/text.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("text is UTF-8 with or without a byte-order mark") {
  CHECK(require_text("", "f").empty());
  CHECK(require_text("猫\t1\r\né\n", "f") == "猫\t1\r\né\n");
  CHECK(require_text("\xEF\xBB\xBF猫\n", "f") == "猫\n");
}

TEST_CASE("other bytes are refused with the file and the line and the way to convert them") {
  const auto [bytes, place] = GENERATE(table<std::string, std::string>({
      {std::string("\xFF\xFEx\0", 4), "line 1 has the byte 0xff"},
      {std::string("x\0\n\0", 4), "line 1 has the byte 0x00"},  // UTF-16 with no mark
      {"x\r\ncaf\xE9\r\n", "line 2 has the byte 0xe9"},
      {"x\n\n\x1A", "line 3 has the byte 0x1a"},
      {"x\xE7\x8C", "line 1 has the byte 0xe7"},
      {"\xED\xA0\x80", "line 1 has the byte 0xed"},
  }));
  CHECK_THROWS_WITH(require_text(bytes, "classes.txt"),
                    Says("classes.txt is not UTF-8") && Says(place) && Says("iconv -f"));
}

TEST_CASE("only ASCII letters are put in lower case") {
  CHECK(lower_case("Train.É.JPEG") == "train.É.jpeg");
}

}  // namespace
}  // namespace paceline
