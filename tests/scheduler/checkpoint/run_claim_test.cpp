#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <thread>

#include "common/files/small_file.h"
#include "common/program/console.h"
#include "common/run/run_weights.h"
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
  std::ofstream(run / kMetricsFile) << kSampleLine;
  CHECK(RunClaim(run, false, kResumeAuto).path() == run);
  write_model(run / kWeightsFile);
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
      {kSummaryFile, summary_with(R"("status": "ok", "steps": 10)")},
      {kMetricsFile, kSampleLine},
      {kReportFile, "<!DOCTYPE html><title>finished · Paceline</title>"}};
  write_model(run / kWeightsFile);
  for (const auto& [name, text] : results) std::ofstream(run / name) << text;
  bool stepped = false;
  {
    const RunClaim claim(run.path(), false, kResumeAuto);
    fs::remove(run / kMetricsFile);
    std::ofstream(run / kReportFile) << "<!DOCTYPE html><title>failed · Paceline</title>";
    SECTION("no summary") {}
    SECTION("a failure before the start") { record_failure(run.path(), "no data", 1, 1); }
    SECTION("a failure after it") {
      std::ofstream(run / kSummaryFile)
          << summary_with(R"("status": "failed", "steps": 10, "resumed_from_step": 10)");
    }
    SECTION("a step in the summary") {
      stepped = true;
      std::ofstream(run / kSummaryFile)
          << summary_with(R"("status": "failed", "steps": 11, "resumed_from_step": 10)");
    }
    SECTION("a step in the metrics") {
      stepped = true;
      std::ofstream(run / kMetricsFile) << R"({"event":"train","seconds":1.0,"step":11})"
                                           "\n{\"ev";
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

TEST_CASE("a run directory is not taken from a live run or from one that trained") {
  const TempDir folder;
  const fs::path run = folder / "run";
  {
    const RunClaim first(run, false);
    CHECK_THROWS_WITH(RunClaim(run, true), Says("another run is writing"));
  }
  CHECK_NOTHROW(RunClaim(run, false));
  std::ofstream(run / kMetricsFile) << kSampleLine;
  CHECK_THROWS_WITH(RunClaim(run, false), Says("--overwrite"));
  write_model(run / kWeightsFile);
  CHECK_NOTHROW(RunClaim(run, true));
  CHECK(fs::exists(run / kWeightsFile));
  fs::remove(run / kMetricsFile);
  CHECK_THROWS_WITH(RunClaim(run, true), Says("nothing else of the run that made it"));
  CHECK_THROWS_WITH(RunClaim(run / kWeightsFile / "below", false),
                    Says("cannot create the run directory"));
}

TEST_CASE("a result that was copied into the directory is not replaced unasked") {
  const TempDir run;
  const auto [name, text] = GENERATE(table<std::string, std::string>(
      {{kSummaryFile, summary_with(R"("status": "ok")")},
       {kReportFile, "<!DOCTYPE html><title>baseline · Paceline</title>"},
       {kModelFile, R"({"format":1,"network":"mlp","class_order":"","layers":[]})"}}));
  std::ofstream(run / name) << text;
  CHECK_THROWS_WITH(RunClaim(run.path(), false), Says(name) && Says("--overwrite"));
  CHECK(read_small_file(run / name, 1000, name) == text);
  CHECK_NOTHROW(RunClaim(run.path(), true));
}

TEST_CASE("the lock is on a file that is open for writing as NFS needs it") {
  const TempDir run;
  const FileDescriptor other(::open((run / kLockFile).c_str(), O_RDWR | O_CREAT, 0666));
  REQUIRE(::flock(other.get(), LOCK_EX) == 0);
  CHECK(is_claimed(run.path()));
  CHECK_THROWS_WITH(RunLock(run.path()), Says("another run is writing"));
}

TEST_CASE(
    "where locks do not reach other hosts a run is kept out while the holder's file changes") {
  const TempDir run;
  const auto sign = [&](int beat) {
    write_fully(FileDescriptor(::open((run / kLockFile).c_str(), O_WRONLY | O_CREAT, 0666)).get(),
                fmt::format("another kernel\ngpu-07\n1\n{}\n", beat));
  };
  sign(0);
  {
    const std::jthread holder([&](const std::stop_token& stop) {
      for (int beat = 1; !stop.stop_requested(); ++beat) {
        sign(beat);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
    CHECK_THROWS_WITH(RunLock(run.path(), Seconds(2)), Says("another run is") && Says("on gpu-07"));
  }
  {
    const RunLock lock(run.path(), Seconds(0.05));
    const auto content = [&] { return read_small_file(run / kLockFile, 1000, "the lock"); };
    for (const std::string first = content(); content() == first;) std::this_thread::yield();
  }
  CHECK(fs::is_empty(run.path()));
}

TEST_CASE("resuming through a link to the newest checkpoint gives up none") {
  const TempDir run;
  publish(run.path(), 10);
  const fs::path latest = run / "checkpoints/latest";
  fs::create_symlink(publish(run.path(), 20).filename(), latest);
  const RunClaim claim(run.path(), false, latest);
  CHECK(resumed_step(run.path(), latest) == 20);
  publish(run.path(), 30);
  CHECK(names_in(run.path()) == "latest step-00000010 step-00000020 step-00000030");
}

TEST_CASE("a run stands for the same weights after --overwrite has claimed it") {
  const TempDir run;
  write_model(run / kWeightsFile);
  fs::path expected = publish(run.path(), 10) / kWeightsFile;
  const bool finished = GENERATE(false, true);
  const std::chrono::hours hour(finished ? 1 : -1);
  fs::last_write_time(run / kWeightsFile, fs::file_time_type::clock::now() + hour);
  if (finished) {
    std::ofstream(run / kSummaryFile) << summary_with(R"("status": "ok")");
    expected = run / kWeightsFile;
  }
  CHECK(weights_of_run(run.path()) == expected);
  const RunClaim claim(run.path(), true);
  CHECK(weights_of_run(run.path()) == expected);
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
