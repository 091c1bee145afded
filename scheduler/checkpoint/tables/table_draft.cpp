#include "scheduler/checkpoint/tables/table_draft.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_part.h"
#include "scheduler/checkpoint/tables/table_file.h"

namespace paceline {

TableDraft::TableDraft(int folder, std::vector<ManifestTable> tables)
    : folder_(folder), tables_(std::move(tables)), found_(tables_.size()) {}

std::vector<std::uint64_t> TableDraft::build_on(const TableChain& base,
                                                const std::filesystem::path& checkpoint) {
  std::vector<std::uint64_t> since(tables_.size());
  for (const TableChain::File& file : base.files) {
    const std::string name = file_name();
    const bool linked = ::linkat(AT_FDCWD, (checkpoint / name).c_str(), folder_, name.c_str(),
                                 AT_SYMLINK_FOLLOW) == 0;
    linked_.push_back(file);
    if (linked && version_of(folder_, name) == file.version) continue;
    unlink_all();
    return since;
  }
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    const ManifestTable* before = base.base_of(tables_[index]);
    tables_[index].first_file = before != nullptr ? before->first_file : linked_.size();
    if (before != nullptr) since[index] = before->least_version;
  }
  return since;
}

void TableDraft::free_name() const {
  if (::unlinkat(folder_, file_name().c_str(), 0) != 0 && errno != ENOENT)
    fail("cannot remove {}: {}", file_name(), std::generic_category().message(errno));
}

void TableDraft::unlink_all() {
  while (!linked_.empty()) {
    linked_.pop_back();
    free_name();
  }
  for (ManifestTable& table : tables_) table.first_file = 0;
}

SafetensorsPlan TableDraft::lay_out(const checkpoint_write::TablePlan& plan) {
  std::vector<TensorHeader> tensors;
  std::vector<std::uint64_t*> offsets;
  places_.assign(tables_.size(), {});
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    ManifestTable& table = tables_[index];
    const std::vector<SavedPartition>& partitions = plan.partitions.at(index);
    if (count_in(partitions, false) == table.rows_held &&
        count_in(partitions, true) == table.sightings_held)
      table.first_file = linked_.size();
    tensors.push_back(partitions_tensor(table));
    offsets.push_back(&places_[index].partitions);
    for (const bool sightings : {false, true}) {
      const auto fields = field_tensors(table, sightings, count_in(partitions, sightings));
      tensors.insert(tensors.end(), fields.begin(), fields.end());
      std::vector<std::uint64_t>& places = places_[index].fields[sightings ? 1 : 0];
      places.resize(fields.size());
      for (std::uint64_t& place : places) offsets.push_back(&place);
    }
  }
  const auto is_whole = [&](const auto& table) { return table.first_file == linked_.size(); };
  if (std::ranges::all_of(tables_, is_whole)) unlink_all();
  SafetensorsPlan layout = plan_safetensors(tensors);
  for (std::size_t index = 0; index < offsets.size(); ++index)
    *offsets[index] = layout.offsets[index];
  return layout;
}

std::uint64_t TableDraft::offset_of(const checkpoint_write::TableField& field) const {
  return places_.at(field.table).fields[field.sightings ? 1 : 0].at(field.field) +
         field.first_word * sizeof(float);
}

void TableDraft::inspect(const checkpoint_write::TableField& field) {
  if (field.sightings || field.field < kValuesField) return;
  Found& found = found_[field.table];
  for (const Payload& frame : field.frames)
    (field.field == kValuesField ? found.values : found.state).add(frame.values);
}

Nonfinite TableDraft::nonfinite() const {
  Nonfinite all;
  for (std::size_t index = 0; index < tables_.size(); ++index) {
    const ManifestTable& table = tables_[index];
    const auto& [values, state] = found_[index];
    const bool updated = table.optimizer.has_value();
    if (values.is_divergence(updated, updated && table.optimizer->rule != RowRule::kAssign))
      return {fmt::format("table '{}' holds a NaN or an infinity", table.name)};
    if (state.nans + state.infinities > 0) {
      return {fmt::format("the optimizer's state of table '{}' holds a NaN or an infinity",
                          table.name)};
    }
    all.infinities += values.nans + values.infinities;
  }
  return all;
}

TableChain TableDraft::complete(Manifest& manifest) const {
  TableChain chain{.files = linked_, .tables = tables_};
  chain.files.push_back({manifest.files.at(file_name()), version_of(folder_, file_name())});
  for (std::size_t number = 0; number < linked_.size(); ++number)
    manifest.files[table_file_name(number)] = linked_[number].checksum;
  for (std::size_t index = 0; index < tables_.size(); ++index)
    chain.tables[index].nonfinite = found_[index].values.nans + found_[index].values.infinities;
  manifest.tables = chain.tables;
  return chain;
}

}  // namespace paceline
