#include <fstream>
#include <sstream>

#include "tests/scheduler/checkpoint/table_job.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

constexpr RowOptimizer kRowwise{.rule = RowRule::kRowwiseAdagrad, .learning_rate = 0.1};
constexpr RowOptimizer kRowAdam{.rule = RowRule::kSparseAdam, .learning_rate = 0.1};
constexpr std::uint64_t kRowCount = 4000;
const NamedTables kOneTable{{"users", {.rows = kRowCount, .width = 64}}};

void push_most(TableJob& job, std::uint64_t seed = 1) {
  job.push(0, kRowwise, seed, 5 * kRowCount, kRowCount);
}

void push_few(TableJob& job, std::uint64_t seed) {
  job.push(0, kRowwise, seed, kRowCount / 100, kRowCount);
}

std::size_t table_files_in(const fs::path& checkpoint) {
  return verify_checkpoint(checkpoint).table_files();
}

// Every row with its state and stamp, all counts and all horizons, as a first checkpoint has them.
std::string whole_file(TableJob& job, const fs::path& run) {
  fs::remove_all(run / kCheckpointFolder);
  const CheckpointWriter::Outcome outcome = job.checkpoint(1000);
  REQUIRE(outcome.error == "");
  REQUIRE(table_files_in(outcome.path) == 1);
  std::ostringstream bytes;
  bytes << std::ifstream(outcome.path / table_file_name(0)).rdbuf()
        << std::ifstream(outcome.path / kManifestFile).rdbuf();
  return bytes.str();
}

void require_resumes_as_is(TableJob& job, const fs::path& run, const NamedTables& tables) {
  const TempDir copy;
  fs::copy(run / kCheckpointFolder, copy / kCheckpointFolder, fs::copy_options::recursive);
  TableJob resumed(copy.path(), 2, tables);
  REQUIRE(resumed.resumption);
  REQUIRE((whole_file(resumed, copy.path()) == whole_file(job, run)));
}

void flip_last_byte(const fs::path& path) {
  const auto written = fs::last_write_time(path);
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(-1, std::ios::end).get();
  file.seekp(-1, std::ios::end).put(static_cast<char>(byte ^ 1)).flush();
  fs::last_write_time(path, written + std::chrono::seconds(1));
}

TEST_CASE("tables that resume on other numbers of servers end as in an undisturbed run") {
  const std::uint64_t seed = GENERATE(1, 2);
  const NamedTables tables{{"../a/b", {.rows = 3000, .width = 48}},
                           {"évicts", {.width = 2, .admit_after = 2, .memory_limit = 400'000}},
                           {"unused", {.width = 1}},
                           {"wide", {.rows = 3, .width = kChunkElements}}};
  const auto train = [&](TableJob& job, std::uint64_t step) {
    // The rule changes and changes back between two checkpoints, and later for good.
    const bool other = step == 4 || step >= 10;
    job.push(0, other == (seed == 1) ? kRowAdam : kRowwise, step, step == 0 ? 9000 : 50, 3000);
    job.push(1, seed == 1 ? kRowAdam : kRowwise, step + seed, 3000, 15'000);
    if (step % 5 == 0) job.push(3, kRowwise, step, 1, 3);
  };
  const TempDir calm_run;
  TableJob calm(calm_run.path(), 1, tables);
  const TempDir run;
  std::optional<TableJob> job;
  std::size_t longest_chain = 0;
  for (std::uint64_t step = 0; step < 12; ++step) {
    if (step % 4 == 0) job.emplace(run.path(), 1 + (seed + step) % 5, tables);
    train(calm, step);
    train(*job, step);
    if (step % 2 == 1)
      longest_chain = std::max(longest_chain, table_files_in(job->checkpoint(step).path));
  }
  job.emplace(run.path(), 3, tables);
  const ManifestTable& evicting = job->resumption->checkpoint->outline().tables[1];
  CHECK(evicting.sightings_held > 0);
  CHECK(evicting.rows_held > 0);
  CHECK(std::ranges::any_of(job->resumption->checkpoint->tables().layers()->at(1).back().partitions,
                            [](const SavedPartition& saved) { return saved.horizon > 1; }));
  CHECK(longest_chain >= 3);
  train(calm, 12);
  train(*job, 12);
  CHECK((whole_file(*job, run.path()) == whole_file(calm, calm_run.path())));
}

TEST_CASE("a checkpoint after 1% of the rows changed is at most 3% of a full one") {
  const TempDir run;
  const NamedTables tables{{"users", {.width = 16}}};
  std::optional<TableJob> job(std::in_place, run.path(), 2, tables);
  job->push(0, kRowwise, 1, 100'000, 30'000);
  const CheckpointWriter::Outcome full = job->checkpoint(1);
  CHECK(full.shared_bytes == 0);
  for (const std::uint64_t step : {2, 3}) {
    if (step == 3) job.emplace(run.path(), 3, tables);
    job->bytes_gathered = 0;
    job->push(0, kRowwise, step, 300, 30'000);
    const CheckpointWriter::Outcome next = job->checkpoint(step);
    std::uint64_t unshared = 0;
    std::uint64_t shared = 0;
    for (const fs::directory_entry& file : fs::directory_iterator(next.path))
      (file.hard_link_count() == 1 ? unshared : shared) += file.file_size();
    CHECK(unshared == next.bytes);
    CHECK(shared == next.shared_bytes);
    CHECK(unshared <= full.bytes * 3 / 100);
    CHECK(job->bytes_gathered <= full.bytes * 3 / 100);
  }
}

TEST_CASE("a checkpoint holds its cut, though training goes on while it is sent") {
  const TempDir calm_run;
  TableJob calm(calm_run.path(), 1, kOneTable);
  const TempDir run;
  TableJob job(run.path(), 3, kOneTable);
  push_most(calm);
  push_most(job);
  job.cut(1);
  std::uint64_t seed = 2;
  job.gather([&] { push_few(job, seed++); });
  TableJob resumed(run.path(), 2, kOneTable);
  SECTION("and no more") {
    CHECK((whole_file(resumed, run.path()) == whole_file(calm, calm_run.path())));
  }
  SECTION("and the next has what came meanwhile") {
    CHECK(table_files_in(job.checkpoint(2).path) == 2);
    require_resumes_as_is(job, run.path(), kOneTable);
  }
}

TEST_CASE("a checkpoint of tables is whole by itself, and builds only on a sound one") {
  const TempDir run;
  TableJob job(run.path(), 2, kOneTable, 1);
  push_most(job);
  const fs::path first = job.checkpoint(1).path;
  push_few(job, 2);
  std::size_t files = 1;
  SECTION("the one before is rotated out") { files = 2; }
  SECTION("the one before is gone") { fs::remove_all(first); }
  SECTION("the one before is altered") { flip_last_byte(first / table_file_name(0)); }
  SECTION("all rows have changed") { job.push(0, kRowwise, 3, 20 * kRowCount, kRowCount); }
  SECTION("one between them could not be published") {
    for (const char* name : {"step-00000002", "step-00000002-paceline"})
      std::ofstream(run / kCheckpointFolder / name) << "mine";
    CHECK_THAT(job.checkpoint(2).error, Says("not Paceline's"));
    push_few(job, 3);
    files = 2;
  }
  CHECK(table_files_in(job.checkpoint(3).path) == files);
  CHECK_FALSE(fs::exists(first));
  require_resumes_as_is(job, run.path(), kOneTable);
}

TEST_CASE("a full checkpoint follows large increments, and outlives damage to the next chain") {
  const TempDir run;
  TableJob job(run.path(), 1, kOneTable, 2);
  push_most(job);
  job.checkpoint(1);
  job.push(0, kRowwise, 2, kRowCount, kRowCount);
  CHECK(table_files_in(job.checkpoint(2).path) == 2);
  fs::path newest;
  for (const std::uint64_t step : {3, 4, 5}) {
    push_few(job, step);
    newest = job.checkpoint(step).path;
    CHECK(table_files_in(newest) == step - 2);
  }
  CHECK(names_in(run.path()) == "step-00000002 step-00000004 step-00000005");

  SECTION("only files that lose their last link make room") {
    const CheckpointFolder folder(run.path());
    CHECK(folder.room_of_newest() == 4096);
    const std::uint64_t whole = fs::file_size(newest / table_file_name(0));
    CHECK(folder.room_of_oldest(1) > whole);
    CHECK(folder.room_of_oldest(1) < 2 * whole);
    CHECK(folder.make_room(0, 2 * whole).empty());
    CHECK(folder.make_room(0, whole).size() == 1);
    CHECK(folder.make_room(0, whole / 10).empty());
  }
  SECTION("damage to the newest file costs one checkpoint") {
    flip_last_byte(newest / table_file_name(2));
    CHECK(resumed_step(run.path()) == 4);
  }
  SECTION("damage to a shared file costs the chain") {
    flip_last_byte(newest / table_file_name(0));
    CHECK(resumed_step(run.path()) == 2);
  }
}

TEST_CASE("a resumed job holds no table file open, so removing one frees its room") {
  const TempDir run;
  std::optional<TableJob> job(std::in_place, run.path(), 2, kOneTable);
  push_most(*job);
  job->checkpoint(1);
  push_few(*job, 2);
  job->checkpoint(2);
  REQUIRE(table_files_in(job->checkpoint(3).path) == 3);
  job.emplace(run.path(), 3, kOneTable);
  for (const fs::directory_entry& descriptor : fs::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    CHECK_THAT(fs::read_symlink(descriptor, closed).filename().string(), !Says(kTablesPrefix));
  }
}

TEST_CASE("a checkpoint that has little time adds to a chain that would otherwise end") {
  const TempDir run;
  TableJob job(run.path(), 1, kOneTable);
  push_most(job);
  job.checkpoint(1);
  job.push(0, kRowwise, 2, kRowCount, kRowCount);
  job.checkpoint(2);
  push_few(job, 3);
  const bool hurried = GENERATE(false, true);
  if (hurried) job.hurry();
  CHECK(table_files_in(job.checkpoint(3).path) == (hurried ? 3 : 1));
  require_resumes_as_is(job, run.path(), kOneTable);
}

TEST_CASE("a chain ends while the disk still has room for a full checkpoint") {
  const std::vector<ManifestTable> tables{{.spec = {.width = 22}, .rows_held = 10}};
  TableChain chain{.files = {{.checksum = {1000}}}};
  CHECK_FALSE(chain.should_end(tables, 2000));
  CHECK(chain.should_end(tables, 1999));
  CHECK(chain.should_end(tables, 1000));
  CHECK_FALSE(chain.should_end(tables, 999));
  chain.files.resize(32);
  CHECK(chain.should_end(tables, ~0ULL));
  CHECK_FALSE(chain.should_end(tables, 999));
  chain.files.resize(100);
  CHECK(chain.should_end(tables, 999));
}

TEST_CASE("rows that only some shards got from a lost worker reach the next checkpoint") {
  const TempDir run;
  TableJob job(run.path(), 2, kOneTable);
  push_most(job);
  job.push(0, kRowwise, 2, 50, kRowCount, 1);
  const ManifestTable first = read_manifest(job.checkpoint(1).path).tables[0];
  CHECK(first.version == first.least_version + 1);
  push_few(job, 3);
  CHECK(table_files_in(job.checkpoint(2).path) == 2);
  const TempDir copy;
  fs::copy(run / kCheckpointFolder, copy / kCheckpointFolder, fs::copy_options::recursive);
  TableJob resumed(copy.path(), 3, kOneTable);
  // The manifests differ in the least version.
  const auto rows_of = [](const std::string& bytes) {
    return bytes.substr(0, bytes.rfind("{\"crc32\": "));
  };
  CHECK((rows_of(whole_file(resumed, copy.path())) == rows_of(whole_file(job, run.path()))));
}

TEST_CASE("a shard may begin its tables again at any moment of a checkpoint") {
  const int moment = GENERATE(0, 1, 2, 4);
  const bool changed = moment == 1 && GENERATE(false, true);
  const TempDir run;
  TableJob job(run.path(), 2, kOneTable);
  job.push(0, kRowAdam, 1, 2 * kRowCount, kRowCount);
  job.cut(1);
  int turns = 0;  // with rows
  bool again = false;
  const CheckpointWriter::Outcome outcome = job.gather([&] {
    if (job.bytes_gathered > 0) ++turns;
    if (turns < moment || std::exchange(again, true)) return;
    if (changed) job.push(0, kRowAdam, 2, 10, kRowCount);
    job.send_again(1);
  });
  REQUIRE(again);
  if (changed) {
    CHECK(outcome.path.empty());
    CHECK_THAT(job.warnings, Says("taken again"));
    job.checkpoint(2);
  }
  require_resumes_as_is(job, run.path(), kOneTable);
}

TEST_CASE("a checkpoint fits only tables of the same names, sizes and widths") {
  const TempDir run;
  const NamedTables saved{{"a", {.rows = 10, .width = 2}}, {"b", {.width = 2}}};
  TableJob(run.path(), 1, saved).checkpoint(1);
  const auto resume = [&](const NamedTables& tables) {
    return TableJob(run.path(), 2, tables).checkpoint(2).error;
  };
  CHECK_THROWS_WITH(resume({saved[0]}), Says("it has table 'b', and this job has not"));
  CHECK_THROWS_WITH(resume({saved[0], {"c", {.width = 2}}}), Says("it has no table 'c'"));
  CHECK_THROWS_WITH(resume({{"a", {.rows = 11, .width = 2}}, saved[1]}),
                    Says("table 'a' has 10 rows of width 2 there and 11 rows of width 2 here"));
  CHECK_THROWS_WITH(resume({saved[0], {"b", {.width = 3}}}), Says("table 'b'") && Says("width 3"));
  CHECK(resume({{"b", {.width = 2, .admit_after = 3, .memory_limit = 1 << 20}}, saved[0]}) == "");
}

TEST_CASE("a table whose rows are not finite is not saved") {
  const TempDir run;
  TableJob job(run.path(), 1, kOneTable);
  push_most(job);
  job.checkpoint(1);
  wire::RowChange terms;
  *terms.mutable_push() = to_wire(kRowwise);
  terms.set_weight(1);
  std::string fault = "the optimizer's state of table 'users' holds";
  float gradient = 1e30F;
  if (GENERATE(false, true)) {
    *terms.mutable_push() = to_wire(RowOptimizer{.learning_rate = 1e10});
    fault = "table 'users' holds a NaN";
    gradient = 1e35F;
  }
  job.change(0, terms, {{5}, std::vector<float>(64, gradient)});
  for (const std::uint64_t step : {2, 3}) CHECK_THAT(job.checkpoint(step).error, Says(fault));
  CHECK(names_in(run.path()) == "step-00000001");
}

TEST_CASE("the checkpoint of format version 2 opens with its increment") {
  const TempDir run;
  fs::create_directory(run / kCheckpointFolder);
  fs::copy(PACELINE_FIXTURES "/checkpoint-v2", run / kCheckpointFolder / "step-00000002");
  const NamedTables tables{{"items", {.width = 32, .admit_after = 2}}};
  const TempDir again_run;
  TableJob again(again_run.path(), 1, tables);
  for (const std::uint64_t seed : {1, 2}) again.push(0, kRowwise, seed, 700, 500);
  again.push(0, kRowwise, 3, 20, 600);
  TableJob resumed(run.path(), 2, tables);
  CHECK(table_files_in(resumed.resumption.value().path) == 2);
  CHECK((whole_file(resumed, run.path()) == whole_file(again, again_run.path())));
}

}  // namespace
}  // namespace paceline::test
