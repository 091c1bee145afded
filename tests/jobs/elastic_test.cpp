// Which samples are trained on when workers come and go, and async training with a slow worker.

#include <fmt/core.h>

#include <csignal>
#include <fstream>
#include <set>
#include <thread>

#include "common/base/json.h"
#include "tests/jobs/logging_job.h"
#include "tests/support/catch.h"
#include "tests/support/sanitizer.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("from 3 to 2 to 4 workers within an epoch no sample is skipped or trained on again",
          "[slow]") {
  constexpr int kSamples = 28'801;
  const std::string store = GENERATE("dist_sync", "dist_async", "dist_sync --balance 1");
  CAPTURE(store);
  const bool balances = store.ends_with("--balance 1");
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), kSamples);
  const std::string flags = "--network mlp --batch-size 16 --num-epochs 1 --kv-store " + store;
  // The epoch would take 24 s, so it outlasts the changes on a loaded machine too.
  LoggingJob job("-n 3 --min-workers 2", words(flags + " --data-train", {data}));
  const std::string rate = "--paced-rate 200";
  job.add_worker(balances ? "--paced-rate 50" : rate);
  for (int worker = 1; worker < 3; ++worker) job.add_worker(rate);
  job.await_steps(0, 2);
  if (balances) {
    job.scheduler.await_output("Shares from step");
    job.await_steps(0, 2);
  }
  ::kill(job.workers[0].pid(), SIGKILL);
  job.await_steps(1, 4);
  job.add_worker(rate);
  job.add_worker(rate);
  job.await_steps(3, 1);
  job.await_steps(4, 2);
  ::kill(job.scheduler.pid(), SIGTERM);
  const Run first = job.finish();
  CAPTURE(first.output);

  const auto rest_log = runs.folder() / "rest.samples";
  const Run rest =
      train(runs, "-n 2 -s 1", data, words(flags + " --paced-rate 1e8 --log-samples", {rest_log}),
            first.directory);
  std::vector<int> uses(kSamples);
  std::map<std::uint64_t, std::size_t> step_sizes;
  for (const auto& log : {job.log(0), job.log(1), job.log(2), job.log(3), job.log(4), rest_log}) {
    for (const LoggedStep& step : read_log(log)) {
      for (const std::uint64_t id : step.ids) ++uses.at(id);
      step_sizes[step.step] += step.ids.size();
    }
  }
  // The kill may have come between a step's line and its report.
  const std::vector<LoggedStep> lost = read_log(job.log(0));
  for (const std::uint64_t id : lost.back().ids) uses[id] -= uses[id] == 2 ? 1 : 0;
  CHECK(std::ranges::count(uses, 1) == kSamples);
  if (store == "dist_async") return;
  // Only the steps that were open at the loss lack its share, and the epoch's last is short.
  std::erase_if(step_sizes, [](const auto& entry) { return entry.second == 48; });
  CHECK(step_sizes.size() <= 5);
}

TEST_CASE("a run resumed in mid-epoch sees the same samples and pixels with any worker count",
          "[slow]") {
  Runs runs;
  const auto data = write_toy_recordio(runs.folder(), 101);
  // By step: each sample's number and checksum.
  using Seen = std::map<std::uint64_t, std::set<std::pair<std::uint64_t, std::uint32_t>>>;
  int count = 0;
  const auto logged = [&](const std::string& job, const std::string& more, Seen& seen,
                          const std::filesystem::path& resume = {}) {
    const auto log = runs.folder() / fmt::format("{}.samples", count++);
    Run run = train(runs, job, data,
                    words("--network mlp --image-shape 3,16,16 --random-resized-crop 1 "
                          "--brightness 0.3 --num-epochs 2 --lr 0.01 --batch-size 4 " +
                              more + " --log-samples",
                          {log}),
                    resume);
    for (const auto& [step, ids, checksums] : read_log(log)) {
      for (std::size_t i = 0; i < ids.size(); ++i) {
        REQUIRE(seen[step].emplace(ids[i], checksums[i]).second);
      }
    }
    return run;
  };
  Seen whole;
  const Run undisturbed = logged("-n 3 -s 1", "", whole);
  REQUIRE(whole.size() == 18);
  Seen before;
  const Run stopped = logged("-n 3 -s 1", "--max-steps 4", before);
  // Two workers and one have to accumulate.
  for (const auto& [job, more] :
       {std::pair("-n 2 -s 2", ""), {"-n 5 -s 1", ""}, {"", "--cpu-devices 3"}}) {
    CAPTURE(job);
    Seen seen = before;
    const Run resumed = logged(job, more, seen, stopped.directory);
    CHECK((seen == whole));
    CHECK(relative_error(resumed.weights(), undisturbed.weights()) <= 1e-5);
  }
  CHECK_THROWS_WITH(logged("", "--seed 3", before, stopped.directory),
                    Says("It has --seed 0, and this run has 3"));
}

TEST_CASE("a resumed run doubles its loss scale at the same step as an undisturbed one") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 2010);
  const std::string flags =
      "--network mlp --image-shape 1,4,4 --batch-size 1 --num-epochs 1 "
      "--loss-scale 4 --disp-batches 1 ";
  const Run stopped = train(runs, "", data, words(flags + "--max-steps 1995"), {});
  const Run resumed = train(runs, "", data, words(flags), stopped.directory);
  const std::vector<double> scales = resumed.series("train", "loss-scale");
  // Steps 2001 to 2010 have the doubled scale.
  CHECK(std::ranges::count(scales, 8) == 10);
}

// Eight workers, the last of which is frozen for two thirds of the time.
Run train_with_a_slow_worker(Runs& runs, const Words& flags) {
  constexpr int kWorkers = 8;
  LoggingJob job(fmt::format("-n {}", kWorkers), flags);
  for (int worker = 0; worker < kWorkers; ++worker) job.add_worker();
  const std::jthread brake([pid = job.workers.back().pid()](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      ::kill(pid, SIGSTOP);
      std::this_thread::sleep_for(20ms);
      ::kill(pid, SIGCONT);
      std::this_thread::sleep_for(10ms);
    }
  });
  Run run = job.finish();
  INFO(run.output);
  REQUIRE(run.status == 0);
  const auto kept = runs.fresh_directory();
  std::filesystem::rename(run.directory, kept);
  return {run, kept};
}

TEST_CASE("eight async workers with a slow one come within 2 points of sync on their defaults",
          "[slow]") {
  SKIP_UNDER_SANITIZER("it takes too long");
  const std::filesystem::path data = "/usr/share/datasets/fashion-mnist";
  if (!std::filesystem::exists(data)) SKIP_TEST("dataset-fashion-mnist is not installed");
  Runs runs;
  const auto accuracy = [&](const std::string& store) {
    const Run run = train_with_a_slow_worker(
        runs, words("--network mlp --num-epochs 2 --kv-store",
                    {store, "--data-train", data / "train-images-idx3-ubyte.gz", "--data-val",
                     data / "t10k-images-idx3-ubyte.gz"}));
    return run.number("/val_accuracy");
  };
  const double sync = accuracy("dist_sync");
  CHECK(sync > 0.8);
  CHECK(accuracy("dist_async") >= sync - 0.02);
}

TEST_CASE("staleness is reported and never exceeds its bound", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 1200);
  const auto most_staleness = [&](const std::string& bound) {
    const Run run = train_with_a_slow_worker(
        runs, words("--network mlp --batch-size 8 --num-epochs 2 --kv-store dist_async " + bound,
                    {"--data-train", data, "--data-val", data}));
    CHECK(run.number("/samples") == 2400);
    CHECK(run.number("/val_accuracy") > 0.9);
    return run.number("/staleness/most");
  };
  CHECK(most_staleness("") > 4);
  CHECK(most_staleness("--max-staleness 4") <= 4);
  CHECK(most_staleness("--max-staleness 0") == 0);
}

}  // namespace
}  // namespace paceline::test
