#include "launcher/plan/launch_flags.h"

#include "launcher/nodes/run_flags.h"
#include "tests/support/catch.h"
#include "tests/support/words.h"

namespace paceline {
namespace {

TEST_CASE("another launcher's options are answered with the nearest of ours") {
  const auto [line, hint] = GENERATE(
      table<std::string, std::string>({{"-np 2", "no -np. The nearest is -n"},
                                       {"-n 2 -npernode 1", "no -npernode. The nearest is -n"},
                                       {"-x NAME=1 -n 2", "no -x. The nearest is --env"},
                                       {"-n 2 -hostfile hosts", "Did you mean --hostfile?"},
                                       {"-n 2 -host a,b", "no -host. The nearest is -H"},
                                       {"-n 2 -bind-to none", "not bound to cores"},
                                       {"-n 2 --mca btl self", "--interface"},
                                       {"-n 2 --fp16-allreduce", "--wire-dtype"},
                                       {"--min-np=2", "--min-workers"},
                                       {"--nproc_per_node=2", "paceline run"},
                                       {"-n 2 -p 2222", "host:port"}}));
  CHECK_THROWS_WITH(parse_launch_flags(test::words(line + " python train.py")), Says(hint));
}

TEST_CASE("paceline run answers them with torchrun's") {
  CHECK_THROWS_WITH(parse_run_flags(test::words("-np 2 train.py")), Says("--nproc-per-node"));
  CHECK_THROWS_WITH(parse_run_flags(test::words("-x A train.py")), Says("--env"));
}

TEST_CASE("an option of the launcher that would have no effect is refused") {
  const auto [line, error] = GENERATE(table<std::string, std::string>(
      {{"-n 2 --env LOCAL_RANK=0", "sets LOCAL_RANK itself"},
       {"-n 2 --env-worker WORLD_SIZE=1", "sets WORLD_SIZE itself"},
       {"--join run --local-steps 30", "takes no --local-steps"},
       {"-n 2 --observe --local-steps 30", "Drop one"},
       {"--join run --timeout 30", "takes no --timeout"},
       {"--join run --no-encrypt", "takes no --no-encrypt"},
       {"-n 2 --encrypt --no-encrypt", "not both"},
       {"--join run --secret-file secret", "takes no --secret-file"},
       {"--join run --env-server A=1", "takes no --env-server"}}));
  CHECK_THROWS_WITH(parse_launch_flags(test::words(line + " true")), Says(error));
}

TEST_CASE("local steps reach the workers, and leave time for a checkpoint on a slow link") {
  const auto parse = [](const std::string& line) { return *parse_launch_flags(test::words(line)); };
  const LaunchConfig config = parse("-n 2 --local-steps 30 --wire-dtype int4 python train.py");
  CHECK(config.worker_variables.at("PACELINE_LOCAL_STEPS") == "30");
  CHECK(config.worker_variables.at("PACELINE_WIRE_DTYPE") == "int4");
  CHECK(config.checkpoints.stop_seconds == 600);
  CHECK(parse("-n 2 paceline-worker --local-steps=30").checkpoints.stop_seconds == 600);
  CHECK(parse("-n 2 --stop-timeout 25 --local-steps 30 true").checkpoints.stop_seconds == 25);
  CHECK(parse("-n 2 true").checkpoints.stop_seconds == 25);
}

}  // namespace
}  // namespace paceline
