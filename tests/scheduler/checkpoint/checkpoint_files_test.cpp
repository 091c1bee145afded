#include <fstream>

#include "common/files/small_file.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

std::string bytes_of(const fs::path& path) { return read_small_file(path, 1 << 24, "a file"); }

TEST_CASE("no flipped bit and no cut in any file of a checkpoint goes unnoticed") {
  const TempDir folder;
  Checkpoint checkpoint = random_checkpoint(1, 2);
  checkpoint.model_json = checkpoint.history = "{}";
  write_checkpoint(checkpoint, folder.path(), kGoOn);
  Random random(1);
  int files = 0;
  for (const auto& entry : fs::directory_iterator(folder.path())) {
    const fs::path& path = entry.path();
    const std::string whole = bytes_of(path);
    for (int trial = 0; trial < 20; ++trial) {
      std::string damaged = whole;
      const std::size_t at = random.below(whole.size());
      damaged[at] = static_cast<char>(damaged[at] ^ (1 << random.below(8)));
      std::ofstream(path) << (trial % 2 == 0 ? damaged : whole.substr(0, at));
      REQUIRE_THROWS_WITH(read_checkpoint(folder.path()), Says(path.filename()));
    }
    std::ofstream(path) << whole;
    ++files;
  }
  CHECK(files == 7);
  const std::string manifest = bytes_of(folder / kManifestFile);
  for (std::size_t bit = 0; bit < 8 * manifest.size(); ++bit) {
    std::string damaged = manifest;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    REQUIRE_THROWS_WITH(parse_manifest(damaged), "manifest.json does not match its checksum");
  }
  require_equal(read_checkpoint(folder.path()), checkpoint);
}

TEST_CASE("resume falls back past damage and refuses a newer format") {
  const TempDir run;
  const fs::path first = publish(run.path(), 1);
  const fs::path second = publish(run.path(), 2);
  const fs::path third = publish(run.path(), 3);
  fs::remove(third / kManifestFile);
  SECTION("one is good") {
    fs::resize_file(second / kWeightsFile, 10);
    CHECK_THROWS_AS(resumed_step(run.path(), second), CannotResume);
    const auto resumption = prepare_resumption(run.path(), kResumeAuto, false);
    CHECK(resumption->path == first);
    REQUIRE(resumption->warnings.size() == 2);
    CHECK_THAT(resumption->warnings[1],
               Says("step-00000002 is damaged: model.safetensors has 10 bytes") &&
                   Says("Falling back to " + first.string()));
    publish(run.path(), 2, 2);
    CHECK(names_in(run.path()) ==
          "step-00000001 step-00000002 step-00000002.damaged step-00000003.damaged");
  }
  SECTION("none is") {
    for (const fs::path& path : {first, second}) fs::remove(path / kWeightsFile);
    CHECK_THROWS_WITH(resumed_step(run.path()), Says("no whole checkpoint") && Says("is missing"));
    CHECK(names_in(run.path()) == "step-00000001 step-00000002 step-00000003");
  }
  SECTION("a later release wrote one") {
    std::ofstream(second / kManifestFile)
        << seal_manifest(R"("format": "paceline-checkpoint", "version": 2, "written_by": "9.0"})");
    CHECK_THROWS_WITH(resumed_step(run.path()), Says("format version 2") && Says("(9.0)"));
  }
}

TEST_CASE("a checkpoint larger than the free memory is refused and not taken for damaged") {
  const TempDir run;
  publish(run.path(), 1);
  const std::uint64_t bytes = room_taken_by(publish(run.path(), 2));
  CHECK_THROWS_WITH(prepare_resumption(run.path(), kResumeAuto, false, bytes - 1),
                    Says("step-00000002: the scheduler must hold its"));
  CHECK(prepare_resumption(run.path(), kResumeAuto, false, bytes)->checkpoint.step == 2);
}

}  // namespace
}  // namespace paceline::test
