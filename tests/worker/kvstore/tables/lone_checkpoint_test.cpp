#include <array>
#include <numeric>

#include "common/run/checkpoint_manifest.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

// Up to that step. The first pushes all rows, and the others a few. Returns all.
std::vector<float> train_lone_table(const std::filesystem::path& run, std::uint64_t steps) {
  constexpr std::uint32_t kWidth = 32;
  KVStore store({.type = "local", .run_directory = run, .checkpoints = {.resume = kResumeAuto}});
  const Table table = store.init_tables(
      std::array{TableInit{"t", {.width = kWidth}, RowOptimizer{.rule = RowRule::kAdagrad}}})[0];
  std::vector<std::int64_t> ids(1000);
  std::iota(ids.begin(), ids.end(), -500);
  for (std::uint64_t step = store.resumed() ? store.resumed()->step : 0; step < steps; ++step) {
    const RowIds pushed = std::span(ids).first(step == 0 ? ids.size() : 10 * step);
    const std::vector<float> gradient(pushed.size() * kWidth, static_cast<float>(step + 1));
    store.push_rows(std::array{RowPush{table, {{pushed, gradient}}}});
    store.checkpoint(step + 1, "{}");
  }
  const LookUp found = store.look_up(std::array{RowRequest{table, ids}}).front();
  std::vector<float> rows(found.rows().begin(), found.rows().end());
  store.close();
  return rows;
}

TEST_CASE("a store that runs alone saves the changed rows of a table, and resumes it") {
  const test::TempDir calm;
  const test::TempDir run;
  train_lone_table(run.path(), 2);
  CHECK(train_lone_table(run.path(), 4) == train_lone_table(calm.path(), 4));
  CHECK(verify_checkpoint(run / "checkpoints/step-00000004").table_files() == 4);
}

}  // namespace
}  // namespace paceline
