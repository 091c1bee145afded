#include "launcher/remote/ssh.h"

#include "launcher/process/watched_child.h"
#include "tests/launcher/random_text.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("quoted words come back from a shell as they were") {
  const std::string shell = GENERATE("sh", "tcsh");
  std::filesystem::path path;
  try {
    path = find_program(shell);
  } catch (const std::exception&) {
    SKIP_TEST("it needs tcsh");
  }
  Random random(2);
  std::vector<std::string> words{"printf", "<%s>"};
  std::string expected;
  for (int count = 0; count < 100; ++count) {
    expected += "<" + words.emplace_back(random_text(random, "a '\"\\$`!*?~;&|<>(){}#=%\t")) + ">";
  }
  CHECK(output_of({path, {"-fc", join_for_shell(words)}}, Seconds(60)) == expected);
}

}  // namespace
}  // namespace paceline
