#include "scheduler/export/table_tensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "common/base/units.h"
#include "common/program/printable.h"

namespace paceline {
namespace {

// A disk that lacks less than this is simply full, and the model waits for room as any other does.
constexpr double kLeastSavedBytes = 64 << 20;

// In double, since a fixed table may have 2^63 rows.
double bytes_in_file(const ExportedTable& table, bool listed) {
  const double row = table.key.table().width() * (table.key.type() == wire::Key::FLOAT32 ? 4.0 : 2);
  return listed ? static_cast<double>(table.rows_held()) * (row + sizeof(std::uint64_t))
                : static_cast<double>(table.key.table().rows()) * row;
}

double saved_by_listing(const ExportedTable& table) {
  return bytes_in_file(table, table.listed) - bytes_in_file(table, true);
}

std::string dense_size_text(double bytes) {
  constexpr double kMost = 1e18;
  return (bytes > kMost ? "over " : "") +
         format_bytes(static_cast<std::uint64_t>(std::min(bytes, kMost)));
}

}  // namespace

std::uint64_t ExportedTable::rows_held() const {
  return std::accumulate(held.begin(), held.end(), std::uint64_t{0});
}

std::vector<TensorHeader> ExportedTable::tensors() const {
  Shape shape(key.row_sparse_shape().begin(), key.row_sparse_shape().end());
  if (shape.empty()) shape = {key.table().rows(), key.table().width()};
  if (listed) shape.front() = rows_held();
  const char* type = key.type() == wire::Key::FLOAT32   ? "F32"
                     : key.type() == wire::Key::FLOAT16 ? "F16"
                                                        : "BF16";
  std::vector<TensorHeader> result{{values_name, type, shape}};
  if (listed) result.push_back({ids_name, "I64", {rows_held()}});
  return result;
}

std::vector<ExportedTable> tables_to_export(std::span<const wire::Key> keys,
                                            const ModelSource& source) {
  std::vector<ExportedTable> tables;
  std::vector<ExportedTable> outside_model;
  for (std::uint32_t number = 0; number < keys.size(); ++number) {
    const wire::Key& key = keys[number];
    if (!key.has_table()) continue;
    const auto under = [&](const std::string& values, const std::string& ids) {
      return ExportedTable{number, key, values, ids, {}, key.table().rows() == 0};
    };
    const std::size_t before = tables.size();
    for (const wire::ModelPart::Table& named : source.prefixes) {
      if (named.name() == key.name())
        tables.push_back(under(named.prefix() + "weight", named.prefix() + "ids"));
    }
    const bool row_sparse = !key.row_sparse_shape().empty();
    if (tables.size() > before || key.unsaved() || (row_sparse && source.from_worker)) continue;
    outside_model.push_back(
        under(row_sparse ? key.name() : key.name() + ".weight", key.name() + ".ids"));
  }
  // Of two tables that want one name, the earlier keeps it.
  tables.insert(tables.end(), outside_model.begin(), outside_model.end());
  return tables;
}

std::vector<std::string> fit_tables(std::span<ExportedTable> tables,
                                    std::span<const TensorHeader> others, double room) {
  const auto total = [&] {
    double bytes = 0;
    for (const ExportedTable& table : tables) bytes += bytes_in_file(table, table.listed);
    return bytes;
  };
  std::vector<ExportedTable*> cut_down;
  while (!tables.empty() && total() > room) {
    ExportedTable& table = *std::ranges::max_element(tables, {}, saved_by_listing);
    if (saved_by_listing(table) < kLeastSavedBytes) break;
    table.listed = true;
    cut_down.push_back(&table);
  }

  std::vector<std::string> warnings;
  std::set<std::string> taken;
  for (const TensorHeader& tensor : others) taken.insert(tensor.name);
  for (ExportedTable& table : tables) {
    const std::string wanted = table.values_name;
    while (taken.contains(table.values_name) || (table.listed && taken.contains(table.ids_name))) {
      table.values_name.insert(0, "table.");
      table.ids_name.insert(0, "table.");
    }
    for (const TensorHeader& tensor : table.tensors()) taken.insert(tensor.name);
    if (table.values_name == wanted) continue;
    warnings.push_back(printable(fmt::format(
        "the model has another tensor with a name of table '{}', which is therefore '{}'",
        table.key.name(), table.values_name)));
  }
  for (const ExportedTable* table : cut_down) {
    warnings.push_back(printable(
        fmt::format("the disk has no room for all rows of table '{}', which would take {}. So '{}' "
                    "in the model "
                    "has only the {} that were written or updated, and '{}' has their ids",
                    table->key.name(), dense_size_text(bytes_in_file(*table, false)),
                    table->values_name, format_count(table->rows_held(), "row"), table->ids_name)));
  }
  return warnings;
}

}  // namespace paceline
