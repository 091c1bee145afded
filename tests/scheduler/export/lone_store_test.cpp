// A store with no scheduler, which has to do all of the export within `close`.

#include "common/base/json.h"
#include "common/run/run_directory.h"
#include "common/tensor/safetensors.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "worker/kvstore/kvstore.h"

namespace paceline::test {
namespace {

TEST_CASE("a store that runs alone saves a table of more than it may hold at once") {
  constexpr std::uint64_t kRows = 10'000;
  constexpr std::uint32_t kWidth = 1024;
  const TempDir directory;
  const bool sends_model = GENERATE(false, true);
  const std::vector<std::int64_t> ids{kRows - 1};
  const std::vector<float> row(kWidth, 2);
  KVStore store({.type = "local", .run_directory = directory.path()});
  const std::vector<TableInit> tables{{.key = "users", .spec = {.rows = kRows, .width = kWidth}}};
  store.init_tables(tables).front().write({ids, std::span(row)}).wait();
  if (sends_model) {
    const std::vector<ModelTensor> tensors{
        {"bias", "F32", {kWidth}, [&] { return std::as_bytes(std::span(row)); }}};
    store.save_model(tensors);
  }
  store.close();

  const SafetensorsReader model(directory / kWeightsFile);
  CHECK(model.tensors().size() == (sends_model ? 2 : 1));
  if (sends_model) CHECK(model.read_floats("bias") == row);
  const std::vector<float> rows = model.read_floats("users.weight");
  REQUIRE(rows.size() == kRows * kWidth);
  CHECK(std::vector(rows.end() - kWidth, rows.end()) == row);
  CHECK(rows.front() == 0);
  CHECK(read_json(directory / kSummaryFile)["tables"][0]["rows"] == 1);
}

}  // namespace
}  // namespace paceline::test
