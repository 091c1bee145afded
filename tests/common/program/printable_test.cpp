#include "common/program/printable.h"

#include <algorithm>

#include "common/base/random.h"
#include "common/base/text.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("whatever steers a terminal is spelled out and other text stays") {
  const auto [text, shown] = GENERATE(table<std::string, std::string>(
      {{"a\x1b]0;title\x07", R"(a\x1b]0;title\x07)"},
       {"back\rover\x7f", R"(back\x0dover\u007f)"},
       {"\xc2\x9bJ and \x9bJ", R"(\u009bJ and \x9bJ)"},
       {"\xe2\x80\xaegpj.exe\xe2\x80\xac \xe2\x81\xa6x\xe2\x81\xa9",
        R"(\u202egpj.exe\u202c \u2066x\u2069)"},
       {"cut \xe2\x80", R"(cut \xe2\x80)"},
       {"\u00db \u732b \u05d0 \U0001F408 \\x", "\u00db \u732b \u05d0 \U0001F408 \\x"}}));
  CHECK(printable(text) == shown);
  CHECK(printable_lines(text) == shown);
}

TEST_CASE("a message keeps its lines and a name cannot make any") {
  CHECK(printable_lines("a\n\tb") == "a\n\tb");
  CHECK(printable("a\n\tb") == R"(a\x0a\x09b)");
}

TEST_CASE("any bytes become UTF-8 with no control character and then stay as they are") {
  constexpr std::string_view kBytes = "a[\x1b\x04\x80\x9b\xc2\xe2\xae\xf0";
  Random random(5);
  for (int turn = 0; turn < 2000; ++turn) {
    std::string text;
    while (text.size() < 8) text += kBytes[random.below(kBytes.size())];
    const std::string shown = printable(text);
    REQUIRE(is_utf8(shown));
    REQUIRE(std::ranges::none_of(shown, [](unsigned char byte) { return byte < 0x20; }));
    REQUIRE(shown.find("\xc2\x9b") == std::string::npos);
    REQUIRE(printable(shown) == shown);
  }
}

TEST_CASE("quoted output loses its colours and nothing else") {
  CHECK(without_colours("\x1b[1;31mred\x1b[m \x1b[2J \x1b[3") == "red \x1b[2J \x1b[3");
}

}  // namespace
}  // namespace paceline
