#include "scheduler/checkpoint/tables/saved_tables.h"

#include <utility>

#include "common/base/error.h"
#include "common/table/row_order.h"
#include "scheduler/checkpoint/tables/table_file.h"

namespace paceline {
namespace {

TableLayer find_layer(const ManifestTable& table, std::size_t number, const InputFile& file,
                      const SafetensorsReader& reader) {
  const auto offset_of = [&](const TensorHeader& tensor) {
    const TensorHeader* found = reader.find(tensor.name);
    if (found == nullptr || *found != tensor) {
      fail("{} lacks '{}' in the type and shape that table '{}' needs", table_file_name(number),
           tensor.name, table.name);
    }
    return reader.offset_of(found - reader.tensors().data());
  };
  TableLayer layer{number, std::vector<SavedPartition>(kPartitions)};
  file.read(offset_of(partitions_tensor(table)),
            std::as_writable_bytes(std::span(layer.partitions)));
  for (const bool sightings : {false, true}) {
    for (const TensorHeader& tensor :
         field_tensors(table, sightings, count_in(layer.partitions, sightings)))
      layer.offsets[sightings ? 1 : 0].push_back(offset_of(tensor));
  }
  return layer;
}

}  // namespace

SavedTables::SavedTables(std::vector<ManifestTable> tables,
                         std::span<const std::filesystem::path> files)
    : tables_(std::move(tables)) {
  layers_->resize(tables_.size());
  for (std::size_t number = 0; number < files.size(); ++number) {
    File& file = files_.emplace_back(File{InputFile(files[number])});
    const SafetensorsReader reader(files[number]);
    for (std::size_t index = 0; index < tables_.size(); ++index) {
      if (tables_[index].first_file > number) continue;
      const TableLayer& layer =
          (*layers_)[index].emplace_back(find_layer(tables_[index], number, *file.input, reader));
      file.unread += count_in(layer.partitions, false) + count_in(layer.partitions, true);
    }
    if (file.unread == 0) file.input.reset();
  }
}

std::vector<Payload> SavedTables::read(const TableRead& where, const wire::TablePart& part) {
  std::uint64_t rows = 0;
  for (const wire::RowStates& piece : part.rows()) rows += piece.rows();
  const TableLayer& layer = layers_->at(where.table).at(where.layer);
  File& file = files_[layer.file];
  invariant(file.input && rows <= file.unread, "a saved row is read once");
  const std::vector<std::uint32_t> words = field_words(tables_[where.table], where.sightings);
  std::vector<Payload> frames(words.size() * part.rows_size());
  for (std::size_t field = 0; field < words.size(); ++field) {
    const auto values = std::make_shared<std::vector<float>>(rows * words[field]);
    file.input->read(
        layer.offsets[where.sightings ? 1 : 0][field] + where.first * words[field] * sizeof(float),
        std::as_writable_bytes(std::span(*values)));
    std::span<const float> rest = *values;
    for (int piece = 0; piece < part.rows_size(); ++piece) {
      const std::size_t count = std::size_t{part.rows(piece).rows()} * words[field];
      frames[piece * words.size() + field] = {rest.first(count), values};
      rest = rest.subspan(count);
    }
  }
  file.unread -= rows;
  if (file.unread == 0) file.input.reset();
  return frames;
}

}  // namespace paceline
