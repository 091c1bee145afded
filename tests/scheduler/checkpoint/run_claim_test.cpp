#include <algorithm>
#include <fstream>
#include <map>
#include <thread>

#include "common/files/small_file.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("a run directory without checkpoints is started again only if it has no model") {
  const TempDir folder;
  const fs::path run = folder / "run";
  CHECK_THROWS_AS(RunClaim("", false, kResumeAuto), UsageError);
  CHECK_THROWS_WITH(RunClaim(run, false, folder / "typo"), Says("No such file"));
  CHECK_FALSE(fs::exists(run));
  CHECK(resumed_step(RunClaim(run, false, kResumeAuto).path()) == 0);
  std::ofstream(run / kMetricsFile) << "{}\n";
  CHECK(RunClaim(run, false, kResumeAuto).path() == run);
  std::ofstream(run / kWeightsFile) << "weights";
  CHECK_THROWS_WITH(RunClaim(run, false, kResumeAuto), Says("holds a finished run"));
  CHECK_THROWS_WITH(RunClaim("", false, run), Says("no checkpoint") && Says("--init-from"));
}

TEST_CASE("a run directory is continued or replaced only when that is asked for") {
  const TempDir folder;
  const fs::path run = folder / "run";
  fs::create_directory(run);
  const fs::path first = publish(run, 10);
  const fs::path second = publish(run, 20);
  CHECK_THROWS_WITH(RunClaim(run, false), Says("--resume auto"));
  CHECK_THROWS_WITH(RunClaim(run, false, first), Says("has later checkpoints"));
  CHECK(RunClaim(run, false, second).path() == run);
  CHECK(RunClaim("", true, run).path() == run);
  CHECK(resumed_step(run) == 20);
  SECTION("going back") {
    const RunClaim claim(run, true, first);
    CHECK(resumed_step(run, first, true) == 10);
    publish(run, 15);
    CHECK(names_in(run) == "step-00000010 step-00000015");
    CHECK(resumed_step(run, first, true) == 15);
  }
  SECTION("starting again") {
    const RunClaim claim(run, true);
    CHECK(resumed_step(run, "", true) == 0);
    CHECK_THROWS_WITH(require_checkpoints(run), Says("name " + second.string()));
    publish(run, 10);
    CHECK(names_in(run) == "step-00000010");
  }
  SECTION("branching off") {
    const RunClaim claim(folder / "branch", false, run);
    CHECK(resumed_step(claim.path(), run) == 20);
    publish(claim.path(), 30);
    CHECK_THROWS_WITH(RunClaim(run, false, claim.path()), Says("holds an earlier run"));
    CHECK(names_in(run) == "step-00000010 step-00000020");
  }
}

TEST_CASE("a finished run stays finished unless the job that continues it takes a step") {
  const TempDir run;
  publish(run.path(), 10);
  const std::map<std::string, std::string> results{
      {kSummaryFile, R"({"status": "ok", "steps": 10})"},
      {kMetricsFile, "{\"step\": 10}\n"},
      {kReportFile, "finished"},
      {kWeightsFile, "weights"}};
  for (const auto& [name, text] : results) std::ofstream(run / name) << text;
  bool stepped = false;
  {
    const RunClaim claim(run.path(), false, kResumeAuto);
    std::ofstream(run / kMetricsFile) << "";
    std::ofstream(run / kReportFile) << "failed";
    SECTION("no summary") {}
    SECTION("a failure before the start") { record_failure(run.path(), "no data", 1, 1); }
    SECTION("a failure after it") {
      std::ofstream(run / kSummaryFile) << R"({"steps": 10, "resumed_from_step": 10})";
    }
    SECTION("a step in the summary") {
      stepped = true;
      std::ofstream(run / kSummaryFile) << R"({"steps": 11, "resumed_from_step": 10})";
    }
    SECTION("a step in the metrics") {
      stepped = true;
      std::ofstream(run / kMetricsFile) << "{\"step\": 11}\n{\"st";
    }
    SECTION("a later checkpoint") {
      stepped = true;
      publish(run.path(), 11);
    }
  }
  const bool intact = std::ranges::all_of(results, [&](const auto& result) {
    const fs::path file = run / result.first;
    return fs::exists(file) && read_small_file(file, 100, "a result") == result.second;
  });
  CHECK(intact == !stepped);
}

TEST_CASE("asking whether a directory is claimed never keeps a run out of it") {
  const TempDir run;
  const std::jthread asker([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) is_claimed(run.path());
  });
  for (int claims = 0; claims < 100; ++claims) {
    const RunClaim claim(run.path(), false);
    REQUIRE(is_claimed(run.path()));
  }
}

}  // namespace
}  // namespace paceline::test
