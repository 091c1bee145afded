#include <cmath>
#include <fstream>

#include "common/run/run_weights.h"
#include "scheduler/checkpoint/checkpoint_writer.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
#include "tests/support/read_text.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

TEST_CASE("the last few are kept and a failed or killed write costs none") {
  const TempDir run;
  for (const std::uint64_t step : {1, 20, 20, 300, 100'000'000}) publish(run.path(), step);
  const std::string kept = "step-00000020 step-00000300 step-100000000";
  CHECK(names_in(run.path()) == kept);
  const CheckpointFolder folder(run.path());
  std::ofstream(folder.make_draft() / kWeightsFile) << "half";
  CHECK(folder.list().size() == 3);
  folder.discard_draft();
  CHECK(names_in(run.path()) == kept);
  read_checkpoint(folder.list()[1]);
  fs::create_directories(run / "checkpoints/.unfinished-writing-7/half");
  CHECK(resumed_step(run.path()) == 100'000'000);
  CHECK(names_in(run.path()) == kept);
}

TEST_CASE("on a disk that is nearly full old checkpoints make room and the newest stays") {
  const TempDir run;
  const CheckpointFolder folder(run.path());
  const auto add = [&](std::uint64_t step, std::size_t bytes) {
    std::ofstream(folder.make_draft() / kManifestFile)
        << seal_manifest(std::string(bytes - 100, 'x'));
    return folder.publish_draft(step);
  };
  const std::vector oldest{add(1, 8192), add(2, 8192), add(3, 8192)};
  CHECK(folder.make_room(8192, folder.room_of_newest()).empty());
  CHECK(folder.make_room(8191, folder.room_of_newest(), 3).empty());
  CHECK(folder.make_room(8191, folder.room_of_newest()) == std::vector{oldest[0]});
  add(4, 3 * 8192);
  CHECK(folder.make_room(8191, folder.room_of_newest()).empty());
  CHECK(folder.make_room(8192, folder.room_of_newest()) == std::vector{oldest[1], oldest[2]});
  CHECK(folder.make_room(0, folder.room_of_newest()).empty());
  CHECK(names_in(run.path()) == "step-00000004");
}

TEST_CASE("what the user keeps in checkpoints/ outlasts every rotation and --overwrite") {
  const TempDir run;
  const fs::path folder = run / kCheckpointFolder;
  std::vector<fs::path> own{folder / "step-00000002/model.safetensors",
                            folder / "step-00000009/manifest.json",
                            folder / "step-00000003.damaged/notes", folder / ".unfinished-notes/a",
                            folder / "step-00000008"};
  for (const fs::path& file : own) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << "mine";
  }
  std::ofstream(own.emplace_back(publish(run.path(), 1) / "evaluation.json")) << "mine";
  CHECK(publish(run.path(), 2).filename() == "step-00000002-paceline");
  fs::resize_file(publish(run.path(), 3) / kWeightsFile, 1);
  CHECK(resumed_step(run.path()) == 2);
  if (GENERATE(false, true)) CHECK_NOTHROW(RunClaim(run.path(), true));
  const fs::path last = publish(run.path(), 4, 1);
  CHECK(CheckpointFolder(run.path()).list() == std::vector{last});
  for (const fs::path& file : own) CHECK(read_text(file) == "mine");
  CHECK_FALSE(fs::exists(folder / "step-00000001" / kWeightsFile));
}

TEST_CASE("a checkpoint that cannot be read is neither renamed nor passed over") {
  const TempDir run;
  publish(run.path(), 1);
  const fs::path newest = publish(run.path(), 2);
  const fs::path part = newest / GENERATE(kManifestFile, kWeightsFile, kProgramFile);
  fs::rename(part, run / "away");
  // A link to itself fails to open, also for root; the other is like a disk that is not mounted.
  fs::create_symlink(GENERATE(false, true) ? part : run / "nowhere", part);
  CHECK_THROWS_WITH(resumed_step(run.path()), Says("cannot open") && Says("is left as it is"));
  CHECK_THROWS_WITH(weights_of_run(run.path()), Says("cannot use"));
  fs::rename(run / "away", part);
  CHECK(resumed_step(run.path()) == 2);
}

TEST_CASE("a resume keeps and takes checkpoints as the run was told unless it is told again") {
  const TempDir run;
  WholeCheckpoint checkpoint = random_checkpoint(1, 2);
  checkpoint.history = format_history({.habits = CheckpointHabits{100, 7, 0.5}});
  publish(run.path(), checkpoint);
  const Resumption resumption = prepare_resumption(run.path(), kResumeAuto, false).value();
  CHECK((with_habits_of(resumption, {}) ==
         CheckpointOptions{.every_steps = 7, .every_minutes = 0.5, .keep = 100}));
  const CheckpointOptions told{.every_steps = 0, .every_minutes = 0, .keep = 3};
  CHECK((with_habits_of(resumption, told) == told));
}

TEST_CASE("a run that recorded no number keeps all unless it plainly kept three") {
  const TempDir run;
  const auto [saved, kept, expected] = GENERATE(table<int, int, int>(
      {{2, 3, kMostKept}, {3, 100, kMostKept}, {6, 5, kMostKept}, {6, 3, kUsuallyKept}}));
  const auto note = [&](const fs::path& path) {
    std::ofstream(run / kMetricsFile, std::ios::app)
        << R"({"event":"checkpoint","seconds":1,"text":"Saved checkpoint )" << path.string()
        << " (1 kB)\"}\n";
  };
  note("parent/checkpoints/step-00000000");
  for (int step = 1; step <= saved; ++step) note(publish(run.path(), step, kept));
  const Resumption resumption = prepare_resumption(run.path(), kResumeAuto, false).value();
  CHECK(with_habits_of(resumption, {}).keep.value_or(kUsuallyKept) == expected);
}

TEST_CASE("a manifest that would take time out of proportion is refused") {
  std::string wide;
  for (int field = 0; field < 200'000; ++field) wide += fmt::format(R"("{}":0,)", field);
  CHECK_THROWS_WITH(parse_manifest(seal_manifest(wide + R"("step":1})")), Says("too many fields"));
  const ManifestKey key{.name = "w", .residuals = {0, 0}, .counts = {{}}};
  CHECK_THROWS_WITH(parse_manifest(format_manifest({.keys = {key}})), Says("residual twice"));
}

TEST_CASE("small checkpoints that come faster than the disk takes them are all written") {
  const TempDir run;
  const CheckpointFolder folder(run.path());
  CheckpointWriter writer(std::make_shared<RunDisk>(run.path()), {.keep = 99});
  for (std::uint64_t step = 1; step <= 12; ++step) {
    random_checkpoint(step, 4).send_to(writer);
  }
  REQUIRE(writer.await(Seconds(120)));
  CHECK(folder.list().size() == 12);
}

TEST_CASE("checkpoints that outrun the disk give way to the newest and NaN is not kept") {
  const TempDir run;
  CheckpointWriter writer(std::make_shared<RunDisk>(run.path()), {.keep = 3});
  std::uint64_t step = 0;
  while (!writer.has_skipped()) {
    REQUIRE(step < 1'000'000);
    random_checkpoint(++step, 2).send_to(writer);
  }
  REQUIRE(writer.await(Seconds(200)));
  const auto outcomes = writer.take_outcomes();
  CHECK(outcomes.size() < step);
  CHECK(outcomes.back().step == step);

  WholeCheckpoint diverged = random_checkpoint(step + 1, 1);
  diverged.arrays[{}][1] = std::nanf("");
  diverged.send_to(writer);
  REQUIRE(writer.await(Seconds(200)));
  CHECK_THAT(writer.take_outcomes().at(0).error, Says("key 'key/0' holds a NaN"));
  CHECK(resumed_step(run.path()) == step);
}

TEST_CASE("a checkpoint that is given up leaves nothing and the next is written") {
  const TempDir run;
  CheckpointWriter writer(std::make_shared<RunDisk>(run.path()), {});
  for (std::size_t count = 1; count < 8; ++count) {
    const auto writes = random_checkpoint(1, 90).writes();
    for (const auto& write : std::span(writes).first(count)) writer.add(write);
    writer.give_up();
    if (count % 2 == 0) REQUIRE(writer.await(Seconds(200)));
  }
  random_checkpoint(2, 90).send_to(writer);
  REQUIRE(writer.await(Seconds(200)));
  CHECK(names_in(run.path()) == "step-00000002");
  require_equal(read_checkpoint(writer.take_outcomes().at(0).path), random_checkpoint(2, 90));
}

}  // namespace
}  // namespace paceline::test
