#include "scheduler/checkpoint/tables/table_file.h"

#include <fmt/core.h>

#include <numeric>

#include "common/protocol/table_conversion.h"
#include "common/protocol/table_part.h"
#include "common/table/row_order.h"

namespace paceline {

static_assert(kPartitions == 1024 && sizeof(SavedPartition) == 4 * sizeof(std::int32_t),
              "version 2 has a tensor of this shape");

std::vector<TensorHeader> field_tensors(const ManifestTable& table, bool sightings,
                                        std::uint64_t count) {
  const auto name = [&](const std::string& field) {
    return fmt::format("{}{}/{}", sightings ? "sighted_" : "", field, table.name);
  };
  // PyTorch can do little with unsigned types.
  std::vector<TensorHeader> tensors{{name("ids"), "I64", {count}},
                                    {name("stamps"), "I32", {count}}};
  if (sightings) {
    tensors.push_back({name("counts"), "I32", {count}});
    return tensors;
  }
  tensors.push_back({name("values"), "F32", {count, table.spec.width}});
  const StateShape state = table.state_shape();
  for (std::uint32_t array = 0; array < state.arrays; ++array)
    tensors.push_back({name(fmt::format("state{}", array)), "F32", {count, state.width}});
  return tensors;
}

TensorHeader partitions_tensor(const ManifestTable& table) {
  return {"partitions/" + table.name, "I32", {kPartitions, 4}};
}

std::vector<std::uint32_t> field_words(const ManifestTable& table, bool sightings) {
  return field_words(table.spec.width, table.state_shape(), sightings);
}

std::uint64_t bytes_per_row(const ManifestTable& table, bool sightings) {
  const std::vector<std::uint32_t> words = field_words(table, sightings);
  return std::accumulate(words.begin(), words.end(), std::uint64_t{0}) * sizeof(float);
}

std::uint64_t count_in(std::span<const SavedPartition> partitions, bool sightings) {
  std::uint64_t count = 0;
  for (const SavedPartition& partition : partitions) count += partition.count(sightings);
  return count;
}

std::uint64_t whole_bytes(std::span<const ManifestTable> tables) {
  std::uint64_t bytes = 0;
  for (const ManifestTable& table : tables) {
    bytes += table.rows_held * bytes_per_row(table, false) +
             table.sightings_held * bytes_per_row(table, true);
  }
  return bytes;
}

wire::TableState state_of(const ManifestTable& table) {
  wire::TableState state;
  *state.mutable_first() = to_wire(table.first);
  if (table.optimizer) *state.mutable_optimizer() = to_wire(*table.optimizer);
  state.set_version(table.version);
  state.set_steps(table.steps);
  state.set_state_version(table.state_version);
  return state;
}

void set_state(ManifestTable& table, const wire::TableState& state) {
  table.first = from_wire(state.first());
  table.optimizer.reset();
  if (state.has_optimizer()) table.optimizer = from_wire(state.optimizer());
  table.version = state.version();
  table.steps = state.steps();
  table.state_version = state.state_version();
}

}  // namespace paceline
