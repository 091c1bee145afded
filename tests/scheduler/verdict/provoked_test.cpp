// Real jobs, each with a fault so large that a loaded machine does not hide it.

#include <fstream>
#include <set>

#include "common/base/json.h"
#include "tests/cluster/test_hosts.h"
#include "tests/support/sanitizer.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

Run succeed(const Runs& runs, const Words& command, std::map<std::string, std::string> more = {}) {
  Run run = runs.collect(Process(command, std::move(more)).finish());
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  return run;
}

std::filesystem::path write_jpegs(const Runs& runs, int side) {
  Random random(1);
  const ImageShape shape{3, side, side};
  const ImageRecord record{0, encode_jpeg(shape, toy_image(shape, 0, random))};
  std::vector<ImageRecord> records(16, record);
  records.back().label = 1;
  write_recordio(runs.folder() / "images.rec", records);
  return runs.folder() / "images.rec";
}

TEST_CASE("a slow reader and a slow decoder and a slow device are each named", "[slow]") {
  const auto [cause, side, flags] = GENERATE(table<std::string, int, std::string>(
      {{"read", 40, "--paced-rate 1000 --data-nthreads 2 --batch-size 2"},
       {"decode", 1000, "--paced-rate 100000 --data-nthreads 1 --batch-size 8"},
       {"compute", 40, "--paced-rate 10 --batch-size 2"}}));
  if (cause == "read") SKIP_UNDER_SANITIZER("no other library may be preloaded");
  Runs runs;
  const Words command = runs.train_command(
      "", write_jpegs(runs, side),
      words("--network mlp --image-shape 3,8,8 --num-epochs 9 --max-steps 8 " + flags));
  const Run run = cause == "read" ? succeed(runs, command, {{"LD_PRELOAD", SLOW_READS}})
                                  : succeed(runs, command);
  CAPTURE(run.output);
  CHECK(run.text("/bottleneck") == cause);
  CHECK_THAT(run.output, Says("Final verdict (paced): "));
  if (cause == "decode") CHECK_THAT(run.output, Says("paceline pack --resize"));
}

TEST_CASE("the time that checkpoints take from the steps is in the accounts") {
  Runs runs;
  const Run run =
      succeed(runs, runs.train_command("", write_toy_idx(runs.folder(), 64),
                                       words("--network mlp --image-shape 1,128,128 --batch-size 1 "
                                             "--max-steps 12 --paced-rate 1e6 "
                                             "--checkpoint-steps 1 --keep-checkpoints 1")));
  CAPTURE(run.output);
  CHECK(run.number("/accounts/workers/0/by_cause/checkpoint") > 0);
}

TEST_CASE("a throttled link is named with its bytes and its rate whatever the devices", "[slow]") {
  constexpr double kBits = 16e6;
  const auto hosts = TestHosts::make(2);
  if (!hosts || !is_installed("tc")) SKIP_TEST("test hosts need root, iproute2 and openssh-server");
  for (const int host : {1, 2}) {
    const auto shape = words("tc qdisc add dev eth0 root tbf rate 16mbit burst 16k latency 400ms");
    REQUIRE(Process(hosts->on(host, shape)).finish().status == 0);
  }
  const Words worker{
      "sh", "-c",
      program("paceline-worker") +
          " --network mlp --image-shape 1,28,28 --num-classes 10 --benchmark 1 --compute-threads 1"
          " --batch-size 6 --max-steps 10 --cpu-devices $((PACELINE_RANK == 0 ? 1 : 3))"};
  const Run run =
      succeed(*hosts, hosts->on(0, hosts->launch_command(hosts->options("-n 2"), worker)));
  CAPTURE(run.output);
  CHECK(run.text("/bottleneck") == "network");
  CHECK_THAT(run.output, Says("The link of 10.88.0.") && Says("kB a step"));
  for (const std::string link : {"/accounts/links/0", "/accounts/links/1"}) {
    CHECK(run.number(link + "/bytes_sent_per_step") ==
          Approx(4 * run.number("/accounts/elements")).epsilon(0.15));
  }
  // On a loaded machine the link really gives less. bench/verdict/causes.py checks the forecasts.
  const double rate = run.number("/accounts/links/0/bits_per_sec");
  CHECK((rate > 0.5 * kBits && rate < 1.2 * kBits));
}

TEST_CASE("a rank that is 50 ms late is named within 50 steps and the trace shows the wait") {
  Runs runs;
  const std::string worker =
      program("paceline-worker") +
      " --network mlp --image-shape 1,8,8 --benchmark 1 --batch-size 6 --max-steps 50 --paced-rate "
      "$((PACELINE_RANK == 1 ? 100 : 600))";
  const Run run = succeed(runs, runs.launch_command("-n 3 -s 2 --trace", {"sh", "-c", worker}));
  CAPTURE(run.output);
  CHECK(run.series("verdict", "step").at(0) < 50);
  CHECK_THAT(run.output.substr(0, run.output.find("Final verdict")), Says("for worker 1 ("));
  CHECK(run.text("/bottleneck") == "straggler");
  CHECK(run.number("/verdict/findings/0/workers/0") == 1);

  std::map<int, std::string> names;
  std::map<std::string, double> exposed;
  std::map<std::string, std::set<std::string>> seen;
  const Json trace = Json::parse(std::ifstream(run.directory / "trace.json"));
  for (const Json& event : trace["traceEvents"]) {
    std::string& name = names[event["pid"]];
    if (event["name"] == "process_name")
      name = event["args"]["name"].get<std::string>().substr(0, 8);
    if (event["ph"] == "X") seen[event["name"]].insert(name);
    if (event["name"] == "non-overlapped communication")
      exposed[name] += event["dur"].get<double>();
  }
  CHECK(seen["step"] == std::set<std::string>{"worker 0", "worker 1", "worker 2"});
  CHECK(seen["serving"] == std::set<std::string>{"server 0", "server 1"});
  CHECK(exposed["worker 0"] - exposed["worker 1"] > 50 * 25'000);
}

TEST_CASE("a program that only pushes and pulls gets a verdict") {
  Runs runs;
  const Run run = succeed(runs, runs.launch_command("-n 2", probe("dist_sync uneven")));
  CAPTURE(run.output);
  CHECK(run.text("/bottleneck") == "straggler");
  CHECK_THAT(run.output, Says("for worker 1 (") && Says("steps/s"));
}

}  // namespace
}  // namespace paceline::test
