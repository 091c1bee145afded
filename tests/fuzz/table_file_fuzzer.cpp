// The input as each file of a checkpoint's table, on its way to two shards. The table is that of
// the seed.

#include "scheduler/checkpoint/tables/table_share.h"
#include "server/tables/table_cut.h"
#include "tests/fuzz/memory_file.h"

namespace paceline::test {
namespace {

void restore_from(const std::filesystem::path& file) {
  const ManifestTable table{.name = "t",
                            .spec = {.width = 2, .admit_after = 2},
                            .optimizer = RowOptimizer{.rule = RowRule::kRowwiseAdagrad},
                            .version = 9,
                            .state_version = 2};
  const std::vector files{file, file};
  SavedTables saved({table}, files);
  for (const int shard : {0, 1}) {
    std::map<std::uint32_t, StoredTable> tables;
    tables.try_emplace(0, table.name, 0, table.spec, partitions_of(shard, 2));
    TableShare share(table, saved.layers()->front(), 0, 0, partitions_of(shard, 2));
    while (!share.done()) {
      wire::TablePart part;
      const std::optional<TableRead> read = share.next(part);
      restore_table(part, read ? saved.read(*read, part) : std::vector<Payload>(), tables);
    }
    TableCut cut(tables);
    wire::TablesWanted wanted;
    wanted.add_tables();
    cut.want(wanted);
    std::uint64_t rows = 0;
    while (const auto counts = cut.next_counts()) {
      for (const auto& partition : counts->header.partitions()) rows += partition.rows();
    }
    invariant(rows == tables.at(0).rows(), "a restored table would lose rows");
    while (cut.next_rows()) continue;
  }
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const paceline::test::MemoryFile file({data, size});
  paceline::test::allow_refusal([&] { paceline::test::restore_from(file.path()); });
  return 0;
}
