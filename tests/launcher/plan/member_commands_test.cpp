#include "launcher/plan/member_commands.h"

#include "launcher/plan/launch_flags.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using Line = std::vector<std::string>;

JobPlan plan_of(Line line) {
  line.insert(line.begin(), {"--num-workers=1", "--hostfile=hosts"});
  return plan_job(*parse_launch_flags(line), parse_hosts("127.0.0.1", "hosts"));
}

TEST_CASE("only the trainer has a deadline to join unless one is given") {
  const auto [line, awaited] =
      GENERATE(table<Line, bool>({{Line{"./train"}, true},
                                  {Line{"--start-timeout=5", "./train"}, false},
                                  {Line{"numactl", "/opt/bin/paceline-worker"}, false}}));
  CHECK(plan_of(line).config.awaits_workers() == awaited);
}

TEST_CASE("options for scripts reach the workers and are refused where they mean nothing") {
  CHECK(plan_of({"--observe", "--wire-dtype=bfloat16", "./train"}).config.worker_variables ==
        Variables{{"PACELINE_OBSERVE", "1"}, {"PACELINE_WIRE_DTYPE", "bfloat16"}});
  CHECK_THROWS_WITH(plan_of({"--wire-dtype=int3", "./train"}), Says("bfloat16"));
  CHECK_THROWS_WITH(plan_of({"--observe", "paceline-worker"}), Says("is for scripts"));
  CHECK_THROWS_WITH(plan_of({"--join=run", "--wire-dtype=float16"}), Says("no --wire-dtype"));
}

}  // namespace
}  // namespace paceline
