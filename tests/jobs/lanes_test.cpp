#include "tests/jobs/runs.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

TEST_CASE("lanes change no byte of a sync run") {
  const auto [options, transport] = GENERATE(table<std::string, std::string>({
      {"-n 2 -s 1", "tcp"},
      {"-n 2 -s 3 --env PROBE_WIRE_TYPE=float16 --no-encrypt", "tcp"},
      {"-n 2 -s 2 --env PROBE_2BIT=1 --replicas 1", "tcp"},
      {"-n 3 -s 1 --env PROBE_HOST_SUM=1 --env PROBE_WIRE_TYPE=bfloat16", "tcp"},
      {"-n 3 -s 1 --env PROBE_HOST_SUM=1", "shared"},
  }));
  CAPTURE(options, transport);
  Runs runs;
  std::vector<std::string> models;
  for (const char* lanes : {" --env PACELINE_LANES=1", " --env PACELINE_LANES=4"}) {
    const Run run = runs.launch(options + lanes, probe("dist_sync drift-wide " + transport));
    CAPTURE(run.output);
    REQUIRE(run.status == 0);
    models.push_back(run.model_bytes());
  }
  CHECK(models[0].size() > 1'000'000);
  CHECK((models[0] == models[1]));
}

}  // namespace
}  // namespace paceline::test
