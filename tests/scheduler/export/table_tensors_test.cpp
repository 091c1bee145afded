#include "scheduler/export/table_tensors.h"

#include "tests/support/catch.h"

namespace paceline::test {
namespace {

wire::Key table_key(const std::string& name, std::uint64_t rows, std::uint32_t width = 16) {
  wire::Key key;
  key.set_name(name);
  key.mutable_table()->set_rows(rows);
  key.mutable_table()->set_width(width);
  return key;
}

// Each table holds 1,000 rows.
std::vector<ExportedTable> counted(const std::vector<wire::Key>& keys,
                                   const ModelSource& source = {}) {
  std::vector<ExportedTable> tables = tables_to_export(keys, source);
  for (ExportedTable& table : tables) table.held = {400, 600};
  return tables;
}

std::vector<TensorHeader> tensors_of(const std::vector<ExportedTable>& tables) {
  std::vector<TensorHeader> all;
  for (const ExportedTable& table : tables) {
    for (const TensorHeader& tensor : table.tensors()) all.push_back(tensor);
  }
  return all;
}

TEST_CASE("tables have PyTorch's names and row-sparse keys their own") {
  std::vector keys{wire::Key(), table_key("users", 5000), table_key("items", 0),
                   table_key("w", 9, 6), table_key("scratch", 0)};
  for (const std::uint64_t side : {9, 2, 3}) keys[3].add_row_sparse_shape(side);
  keys[3].set_type(wire::Key::BFLOAT16);
  keys[4].set_unsaved(true);
  CHECK(tensors_of(counted(keys)) == std::vector<TensorHeader>{{"users.weight", "F32", {5000, 16}},
                                                               {"items.weight", "F32", {1000, 16}},
                                                               {"items.ids", "I64", {1000}},
                                                               {"w", "BF16", {9, 2, 3}}});
  ModelSource source{.from_worker = true};
  for (const char* prefix : {"", "tied."}) {
    source.prefixes.emplace_back().set_name("users");
    source.prefixes.back().set_prefix(prefix);
  }
  CHECK(tensors_of(counted(keys, source)) ==
        std::vector<TensorHeader>{{"weight", "F32", {5000, 16}},
                                  {"tied.weight", "F32", {5000, 16}},
                                  {"items.weight", "F32", {1000, 16}},
                                  {"items.ids", "I64", {1000}}});
}

TEST_CASE("only those fixed tables are listed that the disk has no room for") {
  std::vector tables = counted({table_key("small", 100'000), table_key("large", 100'000'000),
                                table_key("vast", std::uint64_t{1} << 62)});
  const auto [room, listed] = GENERATE(table<double, int>({{7e9, 1}, {6e9, 2}, {-1, 2}}));
  const std::vector<std::string> warnings = fit_tables(tables, {}, room);
  CHECK_FALSE(tables[0].listed);
  CHECK(tables[1].listed == (listed == 2));
  CHECK(tables[2].tensors() ==
        std::vector<TensorHeader>{{"vast.weight", "F32", {1000, 16}}, {"vast.ids", "I64", {1000}}});
  REQUIRE(std::ssize(warnings) == listed);
  CHECK_THAT(warnings[0], Says("no room for all rows of table 'vast'") && Says("'vast.ids'"));
}

TEST_CASE("a table whose name is taken gets another and replaces nothing") {
  std::vector tables = counted({table_key("a", 0), table_key("b", 7)});
  const std::vector<TensorHeader> others{{"a.ids", "I64", {1}}, {"b.ids", "I64", {1}}};
  const std::vector<std::string> warnings = fit_tables(tables, others, 1e9);
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], Says("'table.a.weight'"));
  CHECK(tables[0].ids_name == "table.a.ids");
  CHECK(tables[1].values_name == "b.weight");
}

TEST_CASE("the saved model's table keeps its name against that of an earlier model") {
  ModelSource source{.from_worker = true};
  source.prefixes.emplace_back().set_name("users (2)");
  source.prefixes.back().set_prefix("users.");
  std::vector tables = counted({table_key("users", 5), table_key("users (2)", 7)}, source);
  CHECK(fit_tables(tables, {}, 1e9).size() == 1);
  CHECK(tensors_of(tables) == std::vector<TensorHeader>{{"users.weight", "F32", {7, 16}},
                                                        {"table.users.weight", "F32", {5, 16}}});
}

}  // namespace
}  // namespace paceline::test
