#include "launcher/supervise/member_output.h"

#include <fstream>
#include <sstream>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline {
namespace {

TEST_CASE("a member's output reads the same however its bytes are cut") {
  const std::string text = "one\n\x01status\n\n\x02it broke\n\x02  advice";
  const std::size_t cut = GENERATE_COPY(range<std::size_t>(0, text.size()));
  const test::TempDir folder;
  Console console(Console::Status::kHidden);
  MemberOutput output({.relays_status = true, .shown = false}, folder / "log", console);
  output.add(true, text.substr(0, cut));
  output.add(true, text.substr(cut));
  output.finish();
  CHECK(output.error() == "it broke\n  advice");
  std::ostringstream log;
  log << std::ifstream(folder / "log").rdbuf();
  CHECK(log.str() == "one\n\nerror: it broke\n  advice\n");
}

}  // namespace
}  // namespace paceline
