// TableParts, to a scheduler that gathers them and to a shard that resumes. Each is a byte for its
// length, its header, and frames up to an empty one, each after a byte for its words. The scheduler
// has had the counts of all partitions but the last.

#include <cstring>
#include <utility>

#include "common/protocol/table_part.h"
#include "scheduler/checkpoint/tables/table_draft.h"
#include "scheduler/checkpoint/tables/table_gathering.h"
#include "server/tables/table_cut.h"
#include "tests/fuzz/memory_file.h"

namespace paceline::test {
namespace {

constexpr TableSpec kFuzzedSpec{.width = 2, .admit_after = 2};

// Checks that every field lies inside the file.
struct PlacingSink final : CheckpointSink {
  void add(checkpoint_write::Any write) override {
    if (const auto* plan = std::get_if<checkpoint_write::TablePlan>(&write)) {
      size = draft->lay_out(*plan).size;
      return;
    }
    const auto& field = std::get<checkpoint_write::TableField>(write);
    invariant(draft->offset_of(field) + bytes_in(field.frames) <= size, "rows leave their file");
    draft->inspect(field);
  }
  void give_up() override {}
  std::optional<std::vector<std::uint64_t>> tables_since() const override { return std::nullopt; }
  bool has_room() const override { return true; }
  Seconds stalled_for() const override { return {}; }
  void insist() override {}

  std::optional<TableDraft> draft;
  std::uint64_t size = 0;
};

std::string_view take_counted(std::string_view& bytes, std::size_t unit) {
  if (bytes.empty()) return {};
  const std::string_view taken = bytes.substr(1, unit * static_cast<unsigned char>(bytes[0]));
  bytes.remove_prefix(1 + taken.size());
  return taken;
}

std::vector<Packet<wire::TablePart>> parts_in(std::string_view bytes) {
  std::vector<Packet<wire::TablePart>> parts;
  while (!bytes.empty()) {
    auto& [part, frames] = parts.emplace_back();
    if (!part.ParseFromString(std::string(take_counted(bytes, 1)))) part.Clear();
    for (auto words = take_counted(bytes, 4); words.size() >= 4; words = take_counted(bytes, 4)) {
      std::vector<float> frame(words.size() / sizeof(float));
      std::memcpy(frame.data(), words.data(), frame.size() * sizeof(float));
      frames.push_back(copy_payload(frame));
    }
  }
  return parts;
}

void gather(std::span<const Packet<wire::TablePart>> parts) {
  wire::CheckpointContents contents;
  contents.add_tables();
  PlacingSink sink;
  TableGathering gathering({{0, {"t", kFuzzedSpec}}}, std::vector{&std::as_const(contents)}, sink);
  sink.draft.emplace(/*folder=*/-1, gathering.tables());
  wire::TablePart counts;
  for (std::uint32_t number = 0; number + 1 < kPartitions; ++number)
    counts.add_partitions()->set_number(number);
  gathering.add(0, counts, {});
  for (const auto& [part, frames] : parts) gathering.add(0, part, frames);
  gathering.require_all();
}

void restore(std::span<const Packet<wire::TablePart>> parts) {
  std::map<std::uint32_t, StoredTable> tables;
  tables.try_emplace(0, "t", 0, kFuzzedSpec, partitions_of(15, 16));
  for (const auto& [part, frames] : parts) restore_table(part, frames, tables);
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto parts = paceline::test::parts_in({reinterpret_cast<const char*>(data), size});
  paceline::test::allow_refusal([&] { paceline::test::gather(parts); });
  paceline::test::allow_refusal([&] { paceline::test::restore(parts); });
  return 0;
}
