#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <numeric>

#include "common/files/small_file.h"
#include "common/tensor/safetensors.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

std::string bytes_of(const fs::path& path) { return read_small_file(path, 1 << 24, "a file"); }

TEST_CASE("no flipped bit and no cut in any file of a checkpoint goes unnoticed") {
  const TempDir folder;
  WholeCheckpoint checkpoint = random_checkpoint(1, 2);
  checkpoint.model_json = checkpoint.history = "{}";
  checkpoint.states["random-0"] = "12345";
  write_checkpoint(checkpoint, folder.path());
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
  CHECK(files == 8);
  const std::string manifest = bytes_of(folder / kManifestFile);
  for (std::size_t bit = 0; bit < 8 * manifest.size(); ++bit) {
    std::string damaged = manifest;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << bit % 8));
    REQUIRE_THROWS_WITH(parse_manifest(damaged), "manifest.json does not match its checksum");
  }
  require_equal(read_checkpoint(folder.path()), checkpoint);
}

TEST_CASE("a write may be repeated after a fault unless that has cost earlier values") {
  const TempDir folder;
  const WholeCheckpoint checkpoint = random_checkpoint(4, 40);
  const std::vector<checkpoint_write::Any> writes = checkpoint.writes();
  CheckpointDraft draft(folder.path());
  const auto apply = [&](const checkpoint_write::Any& write) {
    std::visit([&](const auto& what) { draft.write(what); }, write);
  };
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit none{0, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  std::size_t refused = 0;
  for (const checkpoint_write::Any& write : std::span(writes).first(writes.size() - 1)) {
    ::setrlimit(RLIMIT_FSIZE, &none);
    try {
      apply(write);
    } catch (const Error&) {
      ++refused;
    }
    ::setrlimit(RLIMIT_FSIZE, &usual);
    apply(write);
  }
  std::signal(SIGXFSZ, handler);
  REQUIRE(refused == writes.size() - 1);
  SECTION("the disk has kept all") {
    apply(writes.back());
    require_equal(read_checkpoint(folder.path()), checkpoint);
  }
  SECTION("it has dropped some") {
    const std::uint64_t size = fs::file_size(folder / kKeysFile);
    fs::resize_file(folder / kKeysFile, size / 2);
    fs::resize_file(folder / kKeysFile, size);
    CHECK_THROWS_WITH(apply(writes.back()), Says("has lost some of what was written"));
  }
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
        << seal_manifest(R"("format": "paceline-checkpoint", "version": 3, "written_by": "9.0"})");
    CHECK_THROWS_WITH(resumed_step(run.path()), Says("format version 3") && Says("(9.0)"));
  }
}

TEST_CASE("a reordered tensor of any size reaches its file and comes back in pieces") {
  const TensorLayout layout =
      GENERATE(TensorLayout{{700, 3, 3, 100}, {0, 3, 1, 2}}, TensorLayout{{2, 600, 500}, {0, 2, 1}},
               TensorLayout{{3, 0, 2}, {0, 2, 1}}, TensorLayout{{300, 900}, {1, 0}});
  const std::uint64_t elements = element_count(layout.shape);
  const std::vector<UpdateCounts> counts((elements + kChunkElements - 1) / kChunkElements);
  WholeCheckpoint checkpoint{{.keys = {{.name = "w", .layout = layout, .counts = counts}}}};
  checkpoint.arrays[{}].resize(elements);
  std::iota(checkpoint.arrays[{}].begin(), checkpoint.arrays[{}].end(), 0.0F);
  const TempDir folder;
  write_checkpoint(checkpoint, folder.path());
  CHECK(
      (SafetensorsReader(folder / kWeightsFile).read_floats("w") == in_file_order(checkpoint, {})));
  require_equal(read_checkpoint(folder.path()), checkpoint);
}

TEST_CASE("a program's states come back beside any keys and go with their checkpoint") {
  const TempDir run;
  WholeCheckpoint checkpoint = GENERATE(random_checkpoint(1, 2), WholeCheckpoint{{.step = 1}});
  checkpoint.states = {{"empty", ""}, {"long", std::string(100'001, 'x')}};
  const bool own_model = GENERATE(false, true);
  if (own_model) checkpoint.states[kWeightsFile] = "the program's";
  const fs::path path = publish(run.path(), checkpoint);
  require_equal(read_checkpoint(path), checkpoint);
  if (own_model) CHECK(bytes_of(path / kWeightsFile) == "the program's");
  std::ofstream(path / "state-of-the-art") << "mine";
  publish(run.path(), 2, 1);
  CHECK(std::distance(fs::directory_iterator(path), {}) == 1);
  CHECK(bytes_of(path / "state-of-the-art") == "mine");
}

}  // namespace
}  // namespace paceline::test
