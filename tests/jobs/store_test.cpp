#include <fmt/core.h>

#include <fstream>
#include <list>

#include "common/base/random.h"
#include "common/program/member_config.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/sanitizer.h"

namespace paceline::test {
namespace {

double resident_pages(pid_t pid) {
  double size = 0;
  double resident = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid)) >> size >> resident;
  return resident;
}

TEST_CASE("the dense expectations of MXNet's distributed tests hold", "[slow]") {
  const auto [job, scenario] =
      GENERATE(table<std::string, std::string>({{"-n 7 -s 7", "dist_sync dense"},
                                                {"-n 4 -s 4", "dist_device_sync dense-devices"},
                                                {"-n 4 -s 4", "dist_sync dense-devices"},
                                                {"-n 4 -s 4", "dist_sync init"},
                                                {"-n 4 -s 4", "dist_device_sync init"},
                                                {"-n 4 -s 4", "dist_device_sync sums"},
                                                {"-n 7 -s 7", "dist_sync sgd"}}));
  const std::string transport = GENERATE("auto", "tcp");
  Runs runs;
  const Run run = runs.launch(job, probe(scenario + " " + transport));
  CAPTURE(scenario, transport, run.output);
  REQUIRE(run.status == 0);
  CHECK((run.number("/shards/0/bytes_shared") > 0) == (transport == "auto"));
  CHECK((run.number("/shards/0/bytes_received") > 0) == (transport == "tcp"));
  CHECK((run.number("/shards/0/bytes_sent") > 0) == (transport == "tcp"));
}

TEST_CASE("the row-sparse expectations of MXNet's distributed tests hold", "[slow]") {
  const auto [job, scenario] =
      GENERATE(table<std::string, std::string>({{"-n 7 -s 7", "dist_sync row-sparse tcp"},
                                                {"-n 4 -s 3", "dist_async row-sparse"},
                                                {"-n 2 -s 1", "dist_device_sync row-sparse-device"},
                                                {"-n 7 -s 7", "dist_sync row-sparse-sgd"},
                                                {"-n 3 -s 2", "dist_async row-sparse-sgd"}}));
  const Run run = Runs().launch(job, probe(scenario));
  CAPTURE(scenario, run.output);
  CHECK(run.status == 0);
}

TEST_CASE("the expectations of MXNet's distributed test of compression hold") {
  const Run run = Runs().launch("-n 3 -s 3", probe("dist_sync compressed"));
  CAPTURE(run.output);
  CHECK(run.status == 0);
}

TEST_CASE("each coding sends its share of the bytes and gives one result on every path", "[slow]") {
  const auto [variables, push_bytes, reply_bytes] = GENERATE(table<std::string, double, double>(
      {{"--env PROBE_WIRE_TYPE=float16", 2, 2},
       {"--env PROBE_WIRE_TYPE=bfloat16", 2, 2},
       {"--env PROBE_2BIT=1", 0.25, 4},
       {"--env PROBE_2BIT=1 --env PROBE_WIRE_TYPE=bfloat16", 0.25, 2}}));
  Runs runs;
  const Run tcp = runs.launch("-n 2 -s 1 " + variables, probe("dist_sync wander tcp"));
  const Run shared = runs.launch("-n 2 -s 3 " + variables, probe("dist_sync wander"));
  CAPTURE(variables, tcp.output, shared.output);
  REQUIRE((tcp.status == 0 && shared.status == 0));
  CHECK((tcp.model_bytes() == shared.model_bytes()));
  // Of 16 pushes, 12 have weight. The first values are float32.
  constexpr double kElements = 70'001;
  CHECK(tcp.number("/shards/0/bytes_received") ==
        Approx(kElements * (4 + 12 * push_bytes)).margin(64));
  CHECK(tcp.number("/shards/0/bytes_sent") == Approx(kElements * 16 * reply_bytes).margin(64));
}

TEST_CASE("without shared memory a worker says so and uses TCP") {
  Runs runs;
  const Run run = runs.launch(
      "-n 2 -s 1",
      {"sh", "-c", "ulimit -f 100 && exec \"$0\" dist_sync short", program("store-probe")});
  CHECK(run.status == 0);
  CHECK(run.count("no shared memory, so using TCP") == 2);
  CHECK(run.number("/shards/0/bytes_shared") == 0);
  CHECK((run.weights() == std::vector<float>(40'000, 4)));
}

TEST_CASE("100 jobs started by hand in any order all exit by themselves", "[slow]") {
  const TempDir folder;
  Random random(1);
  for (int job = 0; job < 100; ++job) {
    const ReservedPort port;
    std::vector<Words> commands{
        {program("paceline-scheduler"), "--overwrite", "--out", folder.path()},
        {program("paceline-server")},
        {program("paceline-server")}};
    commands.resize(5, probe(job % 2 == 0 ? "dist_sync short" : "dist_async short"));
    std::list<Process> processes;
    while (!commands.empty()) {
      std::swap(commands.back(), commands[random.below(commands.size())]);
      processes.emplace_back(
          commands.back(), std::map<std::string, std::string>{{"DMLC_PS_ROOT_URI", "localhost"},
                                                              {"DMLC_PS_ROOT_PORT", port.number()},
                                                              {"DMLC_NUM_WORKER", "2"},
                                                              {"DMLC_NUM_SERVER", "2"}});
      commands.pop_back();
    }
    for (Process& process : processes) {
      const Finished finished = process.finish();
      CAPTURE(job, finished.output);
      REQUIRE(finished.status == 0);
    }
    REQUIRE((Run{{}, folder.path()}.weights() == std::vector<float>(40'000, 4)));
  }
}

// crowds.cmake names this one.
TEST_CASE("64 workers and 16 servers start and train and exit", "[slow]") {
  Runs runs;
  const Run run = runs.launch(
      "-n 64 -s 16 --timeout 100",
      words("paceline-worker --network mlp --benchmark 1 --batch-size 2 --max-steps 5"));
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  CHECK(run.number("/samples") == 640);
  CHECK(run.number("/shards/0/fewest_updates") == 5);
}

TEST_CASE("an async job applies everybody's updates when worker 0 finishes first") {
  Runs runs;
  const Run run = runs.launch("-n 3 -s 2", probe("dist_async one-fast"));
  REQUIRE(run.status == 0);
  CHECK((run.weights() == std::vector<float>(40'000, 90)));
  CHECK(run.number("/shards/1/fewest_updates") == 90);
}

TEST_CASE("a worker that is slow but alive outlasts the timeout", "[slow]") {
  CHECK(Runs().launch("-n 2 --timeout 2 --start-timeout 60", probe("dist_sync one-slow")).status ==
        0);
}

TEST_CASE("a gradient that is not finite stops the job and names worker and key and step") {
  const std::string type = GENERATE("dist_sync", "dist_async");
  Runs runs;
  const Run run = runs.launch("-n 3 -s 2", probe(type + " poison " + GENERATE("nan", "inf")));
  CHECK(run.status == 1);
  CHECK(run.text("/status") == "failed");
  CHECK_THAT(run.text("/error"),
             Says("worker 1 pushed a NaN or an infinity for key 'dirty' in step 5"));
  CHECK_FALSE(std::filesystem::exists(run.directory / "model.safetensors"));
}

TEST_CASE("a program that breaks the rules fails with the reason and never hangs", "[slow]") {
  const auto [scenario, text] = GENERATE(table<std::string, std::string>(
      {{"dist_sync one-stops",
        "worker 1 has finished, but others still wait for its push number 3"},
       {"dist_sync one-exits 9", ") exited with status 9"},
       {"dist_sync one-exits 0", "exited or lost its connection before the job was done"},
       {"dist_sync one-throws", "my own bug"},
       {"dist_sync other-keys", "initialises key 'b'"},
       {"dist_async one-compresses", "sends 2bit with threshold 0.5"},
       {"dist_sync one-compresses-late", "workers disagree"},
       {"dist_async no-optimizer", "call set_optimizer"},
       {"local short", "each of the 2 workers would train alone"}}));
  Runs runs;
  const Run run = runs.launch("-n 2", probe(scenario));
  CHECK(run.status != 0);
  CHECK_THAT(run.text("/error"), Says(text));
}

TEST_CASE("after a million push-pulls nothing is pending and memory is flat", "[slow]") {
  SKIP_UNDER_SANITIZER("memory is not flat");
  Runs runs;
  const Gate gate;
  Process job(runs.launch_command("-n 1" + gate.launcher_option(), probe("dist_sync soak tcp")));
  job.await_output("warm");
  const pid_t server = job.members().at("server 0");
  const double warm = resident_pages(server);
  REQUIRE(warm > 0);
  job.await_output("soaked");
  CHECK(resident_pages(server) <= 1.05 * warm);
  gate.open();
  CHECK(job.finish().status == 0);
}

TEST_CASE("a worker cannot queue without bound behind a server that does not answer") {
  const Run run = Runs().launch("-n 2", probe("dist_sync run-ahead"));
  CAPTURE(run.output);
  CHECK(run.status == 0);
}

TEST_CASE("threads make keys and push and lease and wait at a barrier beside each other") {
  const std::string transport = GENERATE("auto", "tcp");
  const Run run = Runs().launch("-n 2", probe("dist_sync threads " + transport));
  CAPTURE(run.output);
  CHECK(run.status == 0);
}

TEST_CASE("a key of more than 2 GiB makes the round trip") {
  if (environment_variable("PACELINE_LARGE_TESTS").empty()) {
    SKIP_TEST("it needs 7 GB of memory; set PACELINE_LARGE_TESTS=1 to run it");
  }
  const Run run =
      Runs().launch("-n 1 -s 1", probe(std::string("dist_sync huge ") + GENERATE("auto", "tcp")));
  CAPTURE(run.output);
  CHECK(run.status == 0);
}

TEST_CASE("the exchange benchmark checks its answer and prints one line of JSON") {
  const Finished finished = Process({program("paceline"), "bench", "exchange", "-n", "3",
                                     "--network", "mlp", "--steps", "2", "--json"})
                                .finish();
  CHECK(finished.status == 0);
  CHECK(finished.count("\n") == 1);
  CHECK_THAT(finished.output, Says(R"("workers": 3, "servers": 3, "keys": 6)"));
}

}  // namespace
}  // namespace paceline::test
