// What can go wrong between the start of a resumed job and its first step.

#include <sys/stat.h>

#include <fstream>

#include "common/files/small_file.h"
#include "common/net/endpoint.h"
#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

constexpr const char* kShortRun = "--network mlp --batch-size 4 --num-epochs 1";

TEST_CASE("a resume that fails before its first step leaves a finished run as it was") {
  const std::string options = GENERATE("", "-n 2 -s 1");
  Runs runs;
  const Words command =
      runs.train_command(options, write_toy_idx(runs.folder(), 40), words(kShortRun));
  const Run run = runs.collect(Process(command).finish());
  REQUIRE(run.status == 0);
  const auto results = [&] {
    std::string text;
    for (const char* name : {"summary.json", "metrics.jsonl", "report.html"})
      text += read_small_file(run.directory / name, 1 << 20, "a result");
    return text;
  };
  const std::string before = results();
  const FileDescriptor taken = listen_on({"127.0.0.1", 0});
  const auto check_failure = [&](const std::string& for_job, const Words& for_workers,
                                 const std::string& cause) {
    Words again = command;
    const Words more = words("--resume auto " + for_job);
    again.insert(std::ranges::find(again, "--out"), more.begin(), more.end());
    again.insert(again.end(), for_workers.begin(), for_workers.end());
    const Finished failed = Process(again).finish();
    CAPTURE(options, failed.output);
    CHECK(failed.status == 1);
    CHECK_THAT(failed.output, Says(cause) && !Says("To continue"));
    CHECK((results() == before));
  };
  check_failure("", {"--data-val", "/no/such.rec"}, "/no/such.rec");
  check_failure("--metrics-port " + std::to_string(bound_endpoint(taken).port), {},
                "cannot serve the metrics");
}

TEST_CASE("members outwait a scheduler that is slow to read its checkpoint", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 40);
  const Run first = runs.train("", data, words(kShortRun));
  // Opening this takes until somebody writes.
  const std::filesystem::path slow = first.directory / "metrics.jsonl";
  std::filesystem::remove(slow);
  REQUIRE(::mkfifo(slow.c_str(), 0600) == 0);
  const std::filesystem::path source = runs.folder() / "source";
  std::filesystem::rename(first.directory, source);

  HandJob job("-n 1 --resume " + source.string());
  job.scheduler.await_output("Waiting for members");
  const Words command = command_of(
      "paceline-worker", kShortRun,
      {"--num-epochs=2", "--start-timeout=3", "--compute-threads=1", "--data-train", data});
  Process& worker = job.add(command);
  // A worker that starts later, and has no scheduler at all, gives up meanwhile.
  const ReservedPort silent;
  HandJob::Variables elsewhere = job.variables;
  elsewhere["DMLC_PS_ROOT_PORT"] = silent.number();
  REQUIRE_THAT(Process(command, elsewhere).finish().output, Says("within 3 s"));
  std::ofstream(source / "metrics.jsonl").close();
  const Finished finished = worker.finish();
  CAPTURE(finished.output);
  REQUIRE(finished.status == 0);
  CHECK(job.finish().number("/steps") == 20);
}

}  // namespace
}  // namespace paceline::test
