#include <cmath>
#include <fstream>

#include "common/base/json.h"
#include "common/base/random.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "worker/plan/cost_model.h"

namespace paceline::test {
namespace {

Finished plan(const std::string& line, const std::string& directory = "") {
  Words command = words("paceline plan " + line);
  command.front() = program("paceline");
  if (!directory.empty()) command.insert(command.begin() + 2, directory);
  return Process(command).finish();
}

Json planned(const std::string& line, const std::string& directory = "") {
  const Finished finished = plan(line + " --json", directory);
  CAPTURE(finished.output);
  REQUIRE(finished.status == 0);
  return Json::parse(finished.output);
}

ModelledJob random_job(Random& random) {
  ModelledJob job{.batch = 32,
                  .compute_seconds = 1,
                  .workers = 2 + static_cast<int>(random.below(30)),
                  .link_bytes_per_second = random.uniform(1e9, 1e10)};
  job.shared_servers = job.workers;
  job.layers.resize(1 + random.below(8));
  for (LayerCost& layer : job.layers) layer = {random.uniform(1e7, 2e8), random.uniform(0.1, 1)};
  return job;
}

// Runs steps in small ticks, over a link that always carries the first layer that has bytes left.
double simulated_step(const ModelledJob& job) {
  constexpr double kTick = 1e-3;
  constexpr int kSteps = 20;
  const double bytes_per_element = 8.0 * (job.workers - 1) / job.workers;
  double work = 0;
  for (const LayerCost& layer : job.layers) work += layer.work;
  std::vector<double> unsent(job.layers.size());
  double now = 0;
  const auto pass = [&](double seconds) {
    now += seconds;
    double room = seconds * job.link_bytes_per_second;
    for (double& bytes : unsent) {
      const double sent = std::min(bytes, room);
      bytes -= sent;
      room -= sent;
    }
  };
  double start = 0;
  for (int step = -2; step < kSteps; ++step) {
    if (step == 0) start = now;
    for (std::size_t i = 0; i < unsent.size(); ++i) {
      while (unsent[i] > 0) pass(kTick);
      pass(job.layers[i].work / work / 3);
    }
    for (std::size_t i = unsent.size(); i-- > 0;) {
      pass(job.layers[i].work / work * 2 / 3);
      unsent[i] = job.layers[i].elements * bytes_per_element;
    }
  }
  return (now - start) / kSteps;
}

TEST_CASE("the cost model agrees with a simulation of the schedule") {
  Random random(1);
  for (int trial = 0; trial < 100; ++trial) {
    const ModelledJob job = random_job(random);
    CAPTURE(trial);
    CHECK(predict(job).step_seconds == Approx(simulated_step(job)).epsilon(0.01));
  }
}

TEST_CASE("the cost model never rewards a slower link or a wider type") {
  Random random(2);
  for (int trial = 0; trial < 300; ++trial) {
    ModelledJob job = random_job(random);
    job.workers_per_host = 1 + static_cast<int>(random.below(4));
    job.shared_servers = static_cast<int>(random.below(job.workers));
    job.dedicated_servers = static_cast<int>(random.below(3)) + (job.shared_servers == 0 ? 1 : 0);
    double last = predict(job).step_seconds;
    const auto require_no_slower = [&] {
      const double step = predict(job).step_seconds;
      REQUIRE(step >= job.compute_seconds);
      REQUIRE(step <= last);
      last = step;
    };
    job.link_bytes_per_second *= 1.5;
    require_no_slower();
    job.wire_type = Coding::kFloat16;
    require_no_slower();
    job.two_bit = true;
    require_no_slower();
  }
}

TEST_CASE("the cost model counts the bytes of the busiest link") {
  const auto bytes = [](int workers, int per_host, int shared, int dedicated) {
    return predict({.layers = {{1, 1}},
                    .compute_seconds = 1,
                    .workers = workers,
                    .workers_per_host = per_host,
                    .shared_servers = shared,
                    .dedicated_servers = dedicated})
        .link_bytes;
  };
  CHECK(bytes(4, 4, 4, 0) == 0);
  CHECK(bytes(4, 1, 4, 0) == 6);
  CHECK(bytes(4, 1, 1, 0) == 12);
  CHECK(bytes(4, 1, 0, 1) == 16);
  CHECK(bytes(4, 1, 0, 8) == 4);
  CHECK(bytes(4, 2, 2, 0) == 8);
  CHECK_THROWS_WITH(bytes(4, 1, 0, 0), Says("needs a worker, a server"));
}

TEST_CASE("plan names each limit and recommends what lifts it") {
  const std::string job = "--network resnet50 --batch-size 360 --device-rate 477 ";
  const Json slow_link = planned(job + "--link-rate 1Gbit -n 2");
  CHECK(slow_link["limit"] == "network");
  // 102.4 MB each way, at 956 Mbit/s of payload.
  CHECK(slow_link["step_ms"].get<double>() == Approx(857).epsilon(0.005));
  CHECK(slow_link["recommended"]["wire_dtype"] == "bfloat16");
  CHECK(slow_link["recommended"]["gc_type"] == "none");
  CHECK(slow_link["recommended"]["limit"] == "compute");

  const Json healthy = planned(job + "--link-rate 25G -n 8");
  CHECK(healthy["limit"] == "compute");
  CHECK(healthy["recommended"]["wire_dtype"] == "float32");
  CHECK(healthy["recommended"]["servers"] == 8);

  const Json one_server = planned(job + "--link-rate 100G -n 16 -s 1 --server-rate 1");
  CHECK(one_server["limit"] == "server");
  CHECK(one_server["recommended"]["servers"] == 16);

  // 179.2 MB each way.
  const Json slow_cipher = planned(job + "--link-rate 100G -n 8 --encryption-rate 0.1");
  CHECK(slow_cipher["limit"] == "cipher");
  CHECK(slow_cipher["step_ms"].get<double>() == Approx(3584).epsilon(0.005));

  const Json starved = planned(job + "--decode-rate 100 -n 4");
  CHECK(starved["limit"] == "input");
  CHECK(starved["samples_per_sec"].get<double>() == Approx(400));

  const Finished table = plan(job);
  CHECK(table.count("come from a model") == 1);
  CHECK(table.count("ASSUMED") == 1);
  CHECK(table.count("\n    256  ") == 1);
}

TEST_CASE("plan counts what the backups add to a link") {
  const std::string job = "--parameters 1000 --batch-size 1 --device-rate 1 -n 4 ";
  const auto bytes = [&](const std::string& flags) {
    return planned(job + flags)["link_bytes_per_step"].get<double>();
  };
  CHECK(bytes("--replicas 1") == Approx(7000));
  CHECK(bytes("--min-workers 2") == Approx(7000));
  CHECK(bytes("--min-workers 2 --replicas 0") == Approx(6000));
  // The sum travels in float32 all the same.
  CHECK(bytes("--replicas 1 --wire-dtype float16") == Approx(4000));
  CHECK(bytes("--replicas 1 -s 1") == bytes("-s 1"));
}

TEST_CASE("plan advises local steps only on a link that is far too slow for sync") {
  const std::string job =
      "--network resnet50 --batch-size 32 --device-rate 64 -n 4 --round-trip-ms 50 ";
  const Json far = planned(job + "--link-rate 50Mbit");
  CHECK(far["efficiency"].get<double>() == Approx(0.02).margin(0.001));
  CHECK(far["recommended"]["wire_dtype"] == "int4");
  CHECK(far["recommended"]["local_steps"] == 20);
  CHECK(far["recommended"]["limit"] == "compute");
  CHECK_THAT(plan(job + "--link-rate 50Mbit").output,
             Says("int4, 20 local steps") && Says("--local-steps H"));
  CHECK(planned(job + "--link-rate 1Gbit")["recommended"]["local_steps"] == 0);

  const Json local = planned(job + "--link-rate 50Mbit --local-steps 30 --wire-dtype int4");
  CHECK(local["efficiency"] == 1);
  CHECK(local["recommended"]["local_steps"] == 30);
  CHECK(far["link_bytes_per_step"].get<double>() / local["link_bytes_per_step"].get<double>() ==
        Approx(30 * 4 / (0.5 + 2.0 / 128)));
  const Json wide = planned(job + "--link-rate 50Mbit --local-steps 30");
  CHECK(wide["step_ms"].get<double>() == Approx(far["step_ms"].get<double>() / 30).epsilon(0.03));
  CHECK(wide["recommended"]["wire_dtype"] == "int4");
}

TEST_CASE("plan takes the network and the rates from a finished run") {
  Runs runs;
  const Run run = runs.launch("-n 2", words("paceline-worker --network lenet --benchmark 1 "
                                            "--batch-size 8 --paced-rate 200 --max-steps 10"));
  REQUIRE(run.status == 0);
  const std::string directory = run.directory.string();
  const Finished text = plan("", directory);
  CAPTURE(text.output);
  CHECK(text.count("network  lenet") == 1);
  CHECK(text.count("(paced)") == 1);
  CHECK(text.count("with 2 workers, for which the model gives") == 1);
  const std::string stated = " -n 8 --device-rate 200 --link-rate 10Mbit --workers-per-host 1";
  const Json from_flags =
      planned("--network lenet --image-shape 1,28,28 --num-classes 10 --batch-size 8" + stated);
  CHECK(planned(stated, directory)["step_ms"] == from_flags["step_ms"]);
}

TEST_CASE("plan reads a run on one host of a program that counts no samples") {
  const TempDir folder;
  // Two workers that compute for 0.1 s a step, and a slow one that was lost.
  std::ofstream(folder / "summary.json") << R"({
    "verdict": {"unit": "steps"},
    "settings": {"wire": "gradients in 2 bits with threshold 0.5, weights in float16"},
    "accounts": {"mode": "sync", "elements": 1000, "samples_per_sec": 10, "step_seconds": 0.1,
      "workers": [{"host": "a", "steps": 50, "compute_samples_per_sec": 5},
                  {"host": "a", "steps": 50, "compute_samples_per_sec": 5},
                  {"host": "a", "steps": 9, "compute_samples_per_sec": 1, "present": false}],
      "servers": [{"host": "a"}],
      "links": [{"host": "a", "loopback": true, "bits_per_sec": 4e9}]}})";
  const Json row = planned("-n 1", folder.path());
  CHECK(row["step_ms"].get<double>() == Approx(100));
  CHECK(row["link_assumed"] == true);
  CHECK(row["wire_dtype"] == "float16");
  CHECK(row["gc_type"] == "2bit");
  CHECK_THAT(plan("", folder.path()).output,
             Says("20.0 steps/s with 2 workers, for which the model gives 20.0"));
  CHECK_THAT(plan("--batch-size 8", folder.path()).output, Says("counted no samples"));
  CHECK_THAT(plan("--network mlp", folder.path()).output, Says("needs --device-rate"));

  std::filesystem::create_directory(folder / "paceline-run");
  std::filesystem::rename(folder / "summary.json", folder / "paceline-run/summary.json");
  std::ofstream(folder / "summary.json") << "the user's own";
  CHECK(planned("-n 1", folder.path()) == row);
}

TEST_CASE("plan gives each worker of a balanced run its own share") {
  const TempDir folder;
  std::ofstream(folder / "summary.json") << R"({
    "accounts": {"mode": "sync", "elements": 1000, "samples_per_sec": 400, "step_seconds": 0.1,
      "workers": [{"host": "a", "steps": 50, "samples": 1500, "compute_samples_per_sec": 300},
                  {"host": "a", "steps": 50, "samples": 500, "compute_samples_per_sec": 100}],
      "servers": [{"host": "a"}], "links": []}})";
  CHECK(planned("-n 2", folder.path())["step_ms"].get<double>() == Approx(100).epsilon(0.01));
}

TEST_CASE("plan says what is wrong with its input") {
  const TempDir folder;
  const std::string job = "--parameters 1000 --batch-size 1 --device-rate 1 ";
  for (const auto& [line, cause] : std::vector<std::pair<std::string, std::string>>{
           {"--network resnet50", "--batch-size and --device-rate"},
           {job + "--link-rate 1000", "such as 500Mbit"},
           {job + "--link-rate 1GB", "such as 500Mbit"},
           {job + "--network mlp", "not both"},
           {job + "--num-classes 10", "need --network"},
           {job + "--fp16", "--wire-dtype float16"},
           {job + "--wire-dtype int4", "only for local steps"},
           {job + "--local-steps 5 --gc-type 2bit", "local steps send none"},
           {job + "-s 0", "needs a server"},
           {"a b", "one run directory"}}) {
    const Finished finished = plan(line);
    CHECK(finished.status == 2);
    CHECK_THAT(finished.output, Says(cause));
  }
  CHECK_THAT(plan("", folder.path()).output, Says("has no summary.json"));
  for (const auto& [text, cause] :
       {std::pair{"{", "cannot read"}, {"[1]", "cannot read"}, {"{}", "timed no training steps"}}) {
    std::ofstream(folder / "summary.json") << text;
    const Finished finished = plan("", folder.path());
    CHECK(finished.status == 1);
    CHECK_THAT(finished.output, Says(cause));
  }
}

}  // namespace
}  // namespace paceline::test
