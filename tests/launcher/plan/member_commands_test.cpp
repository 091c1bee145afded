#include "launcher/plan/member_commands.h"

#include "launcher/plan/launch_flags.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("any command but the trainer has the time that a script needs to create its store") {
  using Line = std::vector<std::string>;
  const auto [line, seconds] =
      GENERATE(table<Line, double>({{Line{"./train"}, 600},
                                    {Line{"--start-timeout=5", "./train"}, 5},
                                    {Line{"numactl", "/opt/bin/paceline-worker"}, 30}}));
  Line arguments{"--num-workers=1"};
  arguments.insert(arguments.end(), line.begin(), line.end());
  CHECK(time_to_join(*parse_launch_flags(arguments)) == seconds);
}

}  // namespace
}  // namespace paceline
