#include <cmath>
#include <fstream>

#include "scheduler/checkpoint/checkpoint_writer.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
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
  const auto full_disk = [](const fs::path& draft) {
    std::ofstream(draft / kWeightsFile) << "half";
    fail("no space");
  };
  CHECK_THROWS_WITH(folder.publish(300, 1, full_disk), "no space");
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
    return folder.publish(step, 9, [&](const fs::path& draft) {
      std::ofstream(draft / kWeightsFile) << std::string(bytes, 'x');
    });
  };
  const std::vector oldest{add(1, 8192), add(2, 8192), add(3, 8192)};
  CHECK(folder.make_room(8192).empty());
  CHECK(folder.make_room(8191) == std::vector{oldest[0]});
  add(4, 3 * 8192);
  CHECK(folder.make_room(8191).empty());
  CHECK(folder.make_room(8192) == std::vector{oldest[1], oldest[2]});
  CHECK(folder.make_room(0).empty());
  CHECK(names_in(run.path()) == "step-00000004");
}

TEST_CASE("small checkpoints that come faster than the disk takes them are all written") {
  const TempDir run;
  const CheckpointFolder folder(run.path());
  CheckpointWriter writer(folder, 99);
  for (std::uint64_t step = 1; step <= 12; ++step) {
    CHECK_FALSE(writer.submit(random_checkpoint(step, 4)));
  }
  REQUIRE(writer.await(Seconds(120)));
  CHECK(folder.list().size() == 12);
}

TEST_CASE("checkpoints that outrun the disk give way to the newest and NaN is not kept") {
  const TempDir run;
  CheckpointWriter writer(CheckpointFolder(run.path()), 3);
  std::uint64_t step = 1;
  for (; !writer.submit(random_checkpoint(step, 2)); ++step) REQUIRE(step < 1'000'000);
  REQUIRE(writer.await(Seconds(200)));
  const auto outcomes = writer.take_outcomes();
  CHECK(outcomes.size() < step);
  CHECK(outcomes.back().step == step);

  Checkpoint diverged = random_checkpoint(step + 1, 1);
  diverged.model_json = "{}";
  diverged.keys[0].arrays[0][0] = copy_payload(std::vector{0.0F, std::nanf(""), 0.0F});
  writer.submit(diverged);
  REQUIRE(writer.await(Seconds(200)));
  CHECK_THAT(writer.take_outcomes().at(0).error, Says("key 'key/0' holds a NaN"));
  CHECK(resumed_step(run.path()) == step);
}

}  // namespace
}  // namespace paceline::test
