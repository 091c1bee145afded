// What a training step asks of a GPU, counted by the simulation, and where its update runs.

#include <fmt/format.h>

#include <fstream>
#include <map>

#include "tests/worker/device/cuda/simulated_runs.h"

namespace paceline::test {
namespace {

constexpr double kResNet50Parameters = 25'557'032;

using Counts = std::map<std::string, double>;

// The counts of ResNet-50's second step, and the bytes that the run pinned. They are also printed.
Counts count_step(const std::string& launch, const std::string& flags) {
  Runs runs;
  const auto totals_after = [&](int steps) {
    Words command = words(fmt::format(
        "--network resnet50 --benchmark 1 --image-shape 3,32,32 --batch-size 2 --gpus 0 "
        "--deterministic --max-steps {} {}",
        steps, flags));
    command.insert(command.begin(), program("paceline-worker"));
    const std::filesystem::path file = runs.folder() / "counts";
    const Finished finished =
        Process(runs.launch_command(launch + " --keep-checkpoints 0", command),
                {{"PACELINE_CUDA_MODULE", SIMULATED_MODULE}, {"SIMULATED_COUNTS", file}})
            .finish();
    INFO(finished.output);
    REQUIRE(finished.status == 0);
    Counts totals;
    std::ifstream lines(file);
    for (std::string name; lines >> name;) lines >> totals[name];
    return totals;
  };
  Counts before = totals_after(1);
  Counts step = totals_after(2);
  for (auto& [name, count] : step) {
    if (name != "pinned_bytes") count -= before[name];
    if (count != 0) fmt::print("{:60} {:26} {:.0f}\n", flags, name, count);
  }
  return step;
}

TEST_CASE("a step of one worker updates on its GPU in few calls and never waits on a stream",
          "[slow]") {
  Counts step = count_step("-n 1", "--dtype bfloat16");
  CHECK(step["store.launches"] > 0);
  CHECK(step["store.launches"] + step["store.copies"] < 150);
  CHECK(step["bytes_to_host"] + step["bytes_to_gpu"] < kResNet50Parameters / 1000);
  CHECK(step["pinned_bytes"] < kResNet50Parameters / 100);
  CHECK(step["compute.launches"] > 0);
  for (const char* name : {"compute.synchronisations", "compute.callbacks",
                           "store.synchronisations", "store.callbacks"}) {
    CAPTURE(name);
    CHECK(step[name] == 0);
  }
}

TEST_CASE("a step through a server crosses the bus in as few bits as it needs", "[slow]") {
  const auto [flags, to_host, to_gpu] =
      GENERATE(table<const char*, double, double>({{"--dtype float32", 4, 4},
                                                   {"--dtype float32 --wire-dtype bfloat16", 2, 2},
                                                   {"--dtype bfloat16", 4, 2}}));
  Counts step = count_step("-n 1", fmt::format("--kv-store dist_device_sync {}", flags));
  CHECK(step["bytes_to_host"] / kResNet50Parameters == Approx(to_host).epsilon(0.02));
  CHECK(step["bytes_to_gpu"] / kResNet50Parameters == Approx(to_gpu).epsilon(0.02));
  CHECK(step["pageable_bytes"] == 0);
  CHECK(step["pinned_bytes"] <= 4.1 * kResNet50Parameters);
}

TEST_CASE("the next forward is queued while a step is still on the GPU") {
  Rig rig;
  CHECK(rig.train(GENERATE("", "-n 1"), "--gpus 0", "needs-next-step").number("/steps") == 10);
}

TEST_CASE("one worker that updates on its GPU gives a server's weights through a resume") {
  Rig rig;
  const std::string flags = "--gpus 0 --dtype bfloat16 --deterministic --optimizer adam";
  const Run served = rig.train("-n 1", flags + " --kv-store dist_device_sync");
  CHECK(served.count("on the only worker's GPU") == 0);
  const Run first = rig.train("-n 1 -s 2", flags + " --max-steps 3");
  CHECK(first.count("on the only worker's GPU") == 1);
  const std::filesystem::path link = rig.runs.folder() / "first";
  std::filesystem::create_directory_symlink(first.directory, link);
  const Run resumed = rig.train("-n 1 --resume " + link.string(), flags);
  CHECK(resumed.count("after 3 steps") == 1);
  CHECK((resumed.model_bytes() == served.model_bytes()));
}

TEST_CASE("local steps on a GPU merge into the 16-bit weights that a resume would make") {
  Rig rig;
  const std::string flags = "--gpus 0 --dtype bfloat16 --deterministic --local-steps 2";
  const Run whole = rig.train("-n 1", flags);
  const Run first = rig.train("-n 1", flags + " --max-steps 7");
  const std::filesystem::path link = rig.runs.folder() / "first";
  std::filesystem::create_directory_symlink(first.directory, link);
  CHECK((rig.train("-n 1 --resume " + link.string(), flags).model_bytes() == whole.model_bytes()));
}

TEST_CASE("a worker that others may join leaves the update to the servers") {
  Rig rig;
  const Run run = rig.train("-n 1 --min-workers 1", "--gpus 0 --max-steps 2");
  CHECK(run.count("on the only worker's GPU") == 0);
  CHECK(run.number("/shards/0/bytes_shared") > 3 * run.number("/shards/0/bytes"));
}

TEST_CASE("weights that are saved during 16-bit training keep all their bits") {
  Rig rig;
  const std::string prefix = rig.runs.folder() / "net";
  const std::string flags = "--gpus 0 --dtype bfloat16 --model-prefix " + prefix;
  const Run trained = rig.train(GENERATE("", "-n 2"), flags);
  const Run loaded = rig.train("", "--num-epochs 0 --init-from " + prefix + "-0002.params");
  CHECK((loaded.weights() == trained.weights()));
}

}  // namespace
}  // namespace paceline::test
