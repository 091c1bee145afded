#include "launcher/remote/launchers.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("Slurm's counts expand to one for each node") {
  CHECK(parse_slurm_counts("72(x2),36") == std::vector{72, 72, 36});
  CHECK(parse_slurm_counts("").empty());
  CHECK_THROWS_WITH(parse_slurm_counts("8(x"), Says("SLURM_JOB_CPUS_PER_NODE"));
}

}  // namespace
}  // namespace paceline
