// The rounds of local steps between real processes.

#include <algorithm>
#include <csignal>

#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

Words local_probe(const std::string& line) {
  Words command = probe(line);
  command.front() = std::filesystem::path(command.front()).replace_filename("local-probe");
  return command;
}

std::string weights_hash(const Finished& finished) {
  const std::size_t at = finished.output.find("hash ");
  return at == std::string::npos ? "no hash" : finished.output.substr(at, 21);
}

TEST_CASE("local steps give all workers one model, whatever the servers and checkpoints") {
  Runs runs;
  const Run plain = runs.launch("-n 3 -s 1", local_probe("steps 90"));
  const Run saving = runs.launch("-n 3 -s 3 --checkpoint-steps 61", local_probe("steps 90"));
  const auto resume = [&](const std::string& job) {
    Words command = runs.launch_command(job, local_probe("steps 90"));
    command.insert(std::ranges::find(command, "--out"), {"--resume", saving.directory});
    return runs.collect(Process(command).finish());
  };
  const Run resumed = resume("-n 3 -s 2");
  const Run fewer = resume("-n 2 -s 2");
  CAPTURE(plain.output, saving.output, resumed.output, fewer.output);
  for (const Run* run : {&plain, &saving, &resumed}) {
    REQUIRE(run->status == 0);
    CHECK(run->count(weights_hash(plain)) == 3);
    CHECK((run->model_bytes() == plain.model_bytes()));
  }
  CHECK(resumed.count("restored") == 3);
  CHECK(fewer.status == 0);
  CHECK(fewer.count("restored") == 0);
  CHECK(fewer.count(weights_hash(fewer)) == 2);
}

TEST_CASE("a worker's mistake in local steps ends the job, and is named", "[slow]") {
  const auto [mistake, words] = GENERATE(
      table<std::string, std::string>({{"disagrees", "sends int4 every 9 local steps"},
                                       {"leaves", "worker 1 has finished, but others still wait"},
                                       {"waits", "deadlock"},
                                       {"diverges", "'key0' has a NaN"}}));
  const Run run = Runs().launch("-n 2 -s 2", local_probe(mistake + " 40"));
  CHECK(run.status != 0);
  CHECK_THAT(run.output, Says(words));
}

TEST_CASE("local steps go on through a loss and a joiner, and end with one model", "[slow]") {
  HandJob job("-n 3 --min-workers 2", 2);
  for (int rank = 0; rank < 3; ++rank) job.add(local_probe("changes 2"), rank);
  job.workers[1].await_output("training with 3");
  ::kill(job.workers[0].pid(), SIGKILL);
  job.workers[1].await_output("training with 2");
  job.add(local_probe("changes 2"));
  const Run run = job.finish();
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  const std::string hash = weights_hash(job.workers[1].finish());
  for (const int other : {2, 3}) CHECK(job.workers[other].finish().count(hash) == 1);
}

TEST_CASE("loaded weights are kept whole if the worker that sends them is lost") {
  const int fatal_read = GENERATE(0, 1, 3);  // none, before any has left, and halfway
  HandJob job("-n 3 --min-workers 2", 2);
  for (int rank = 0; rank < 3; ++rank)
    job.add(local_probe("loads " + std::to_string(fatal_read)), rank);
  const Run run = job.finish();
  CAPTURE(fatal_read, run.output);
  REQUIRE(run.status == 0);
  for (const int rank : {1, 2}) {
    CHECK_THAT(job.workers[rank].finish().output,
               Says(fatal_read == 0 ? "the weights of worker 0" : "the weights of worker 1"));
  }
}

}  // namespace
}  // namespace paceline::test
