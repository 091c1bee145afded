#include <algorithm>
#include <csignal>
#include <set>

#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

Words trainer(const std::string& network, const std::filesystem::path& data) {
  return command_of("paceline-worker",
                    "--batch-size 4 --num-epochs 100000 --disp-batches 100 --compute-threads 1",
                    {"--network", network, "--data-train", data});
}

struct Cluster : HandJob {
  explicit Cluster(const std::string& options) : HandJob("--start-timeout 100 " + options, 2) {}

  // Of workers that must succeed.
  std::set<std::string> hashes(std::initializer_list<int> indices) {
    std::set<std::string> found;
    for (const int index : indices) {
      const Finished finished = workers[index].finish();
      CAPTURE(index, finished.output);
      REQUIRE(finished.status == 0);
      found.insert(finished.output.substr(finished.output.rfind("hash ")));
    }
    return found;
  }
};

Words elastic_probe(const std::string& store, int changes) {
  const auto folder = std::filesystem::path(program("store-probe")).parent_path();
  return {folder / "elastic-probe", store, std::to_string(changes)};
}

TEST_CASE("a job below its minimum goes on with equal weights once a worker joins") {
  const std::string store = GENERATE("dist_sync", "dist_async");
  Cluster cluster("-n 3 --min-workers 3");
  for (int rank = 0; rank < 3; ++rank) cluster.add(elastic_probe(store, 2), rank);
  cluster.workers[0].await_output("training with 3");
  ::kill(cluster.workers[0].pid(), SIGKILL);
  cluster.scheduler.await_output("the job has 2 workers, and --min-workers is 3");
  CHECK_THAT(
      Process(command_of("paceline", "status --timeout 60"), cluster.variables).finish().output,
      Says("2 workers and 2 servers") && Says("Is short of workers") && !Says("worker 0"));
  cluster.add(elastic_probe(store, 2));

  CHECK(cluster.hashes({1, 2, 3}).size() == 1);
  const Run run = cluster.finish();
  CAPTURE(run.output);
  CHECK(run.status == 0);
  CHECK(run.count("has joined") == 1);
  CHECK(run.count("dropped a message") == 0);
  CHECK(run.weights().front() < 0);
}

TEST_CASE("a job below its minimum that nobody joins ends with the reason and a checkpoint") {
  Cluster cluster("-n 2 --min-workers 2 --rejoin-timeout 0.2");
  const Words command = trainer("mlp", write_toy_idx(cluster.folder.path(), 6400));
  for (int rank = 0; rank < 2; ++rank) cluster.add(command, rank);
  cluster.scheduler.await_output("Speed:");
  ::kill(cluster.workers[1].pid(), SIGKILL);

  const std::string reason = "the job has 1 worker, and --min-workers is 2. No other joined";
  const Finished survivor = cluster.workers[0].finish();
  CHECK(survivor.status != 0);
  CHECK_THAT(survivor.output, Says(reason));
  const Run run = cluster.finish();
  CAPTURE(run.output);
  CHECK(run.status != 0);
  CHECK_THAT(run.text("/error"), Says(reason));
  CHECK_FALSE(std::filesystem::is_empty(run.directory / "checkpoints"));
}

TEST_CASE("a worker that was given up and wakes is told so and touches nothing", "[slow]") {
  const std::string store = GENERATE("dist_sync", "dist_async");
  Cluster cluster("-n 3 --min-workers 1 --timeout 2");
  for (int rank = 0; rank < 3; ++rank) cluster.add(elastic_probe(store, 3), rank);
  Process& sleeper = cluster.workers[1];
  sleeper.await_output("training with 3");
  ::kill(sleeper.pid(), SIGSTOP);
  cluster.workers[0].await_output("training with 2");
  // Another has its rank by the time it wakes.
  cluster.add(elastic_probe(store, 3)).await_output("training with 3");
  ::kill(sleeper.pid(), SIGCONT);
  const Finished woken = sleeper.finish();
  CHECK(woken.status == 1);
  CHECK_THAT(woken.output, Says("the job went on without this worker, which has been silent"));

  cluster.add(elastic_probe(store, 3));
  CHECK(cluster.hashes({0, 2, 3, 4}).size() == 1);
  const Run run = cluster.finish();
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  const std::vector<float> weights = run.weights();
  CHECK(std::ranges::max(weights) < 0);
  CHECK(std::ranges::min(weights) > -1e6F);
}

TEST_CASE("a joiner with another model or other data or an error in its first step goes alone") {
  Cluster cluster("-n 1 --min-workers 1");
  const auto data = write_toy_idx(cluster.folder.path(), 6400);
  const Words fitting = trainer("mlp", data);
  cluster.add(fitting);
  cluster.scheduler.await_output("Speed:");
  const Finished first = cluster.add(trainer("convnet", data)).finish();
  CHECK(first.status == 1);
  CHECK_THAT(first.output, Says("The job has network: mlp") && Says("it has network: convnet"));
  const Finished second =
      cluster.add(trainer("mlp", write_toy_idx(cluster.folder.path(), 404))).finish();
  CHECK_THAT(second.output, Says("6400 images") && Says("404 images"));
  Words paced = fitting;
  paced.insert(paced.end(), {"--paced-rate", "1000"});
  CHECK_THAT(cluster.add(paced).finish().output, Says("it has gradients: made up"));

  cluster.add(fitting);
  cluster.scheduler.await_output("Going on with 2 workers");
  ::kill(cluster.workers[0].pid(), SIGKILL);
  cluster.scheduler.await_output("Going on with 1 worker");

  Words doomed = fitting;
  doomed.insert(doomed.end(), {"--log-samples", "/dev/full"});
  CHECK_THAT(cluster.add(doomed).finish().output, Says("cannot write to /dev/full"));
  cluster.scheduler.await_output("No space left on device. The job goes on without it.");
}

}  // namespace
}  // namespace paceline::test
