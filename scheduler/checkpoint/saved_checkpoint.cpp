#include "scheduler/checkpoint/saved_checkpoint.h"

#include <fcntl.h>

#include <algorithm>
#include <memory>

#include "common/base/error.h"
#include "common/protocol/chunk_layout.h"
#include "common/tensor/safetensors.h"
#include "scheduler/checkpoint/checkpoint_format.h"
#include "scheduler/checkpoint/nonfinite.h"

namespace paceline {
namespace {

std::string bytes_from(const InputFile& file, std::uint64_t offset, std::uint64_t count) {
  std::string bytes(count, '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::uint64_t chunks_in(const TensorLayout& layout) {
  return (element_count(layout.shape) + kChunkElements - 1) / kChunkElements;
}

}  // namespace

SavedCheckpoint::SavedCheckpoint(const std::filesystem::path& folder) {
  const Manifest manifest = verify_checkpoint(folder);
  const bool own_model = manifest.keys.empty() || manifest.files.contains(kKeysFile);
  for (const auto& [name, checksum] : manifest.files) {
    if (name.starts_with(kTablesPrefix)) continue;
    const InputFile* file = &files_.try_emplace(name, folder / name).first->second;
    if (name.starts_with(kStatePrefix))
      states_[name.substr(std::string_view(kStatePrefix).size())] = file;
    if (own_model && name == kWeightsFile) states_[name] = file;
  }
  const auto text = [&](const char* name) {
    const auto file = files_.find(name);
    return file == files_.end() ? "" : bytes_from(file->second, 0, file->second.size());
  };
  outline_ = {manifest.step,     text(kProgramFile), text(kModelFile), text(kHistoryFile),
              manifest.settings, manifest.keys,      manifest.tables};
  if (!manifest.tables.empty()) open_tables(folder, manifest);
  find_arrays(folder, own_model ? kKeysFile : kWeightsFile);
  for (ManifestKey& key : outline_.keys) {
    if (key.counts.size() == 1)
      key.counts.resize(chunks_in(key.layout), UpdateCounts(key.counts[0]));
  }
}

void SavedCheckpoint::find_arrays(const std::filesystem::path& folder, const char* weights_file) {
  std::map<std::string, SafetensorsReader> readers;
  for (const ArrayId& array : arrays_of(outline_.keys)) {
    const ManifestKey& key = outline_.keys[array.key];
    const char* name = file_of(array, weights_file);
    if (!files_.contains(name)) fail("{} does not list {}", kManifestFile, name);
    const SafetensorsReader& reader = readers.try_emplace(name, folder / name).first->second;
    const std::string tensor = tensor_name_of(array, key);
    const TensorHeader* header = reader.find(tensor);
    if (header == nullptr || header->shape != shape_in_file(key.layout) || header->dtype != "F32") {
      fail("{} lacks '{}' as float32 in the shape that {} gives", name, tensor, kManifestFile);
    }
    arrays_[array] = {&files_.at(name), reader.offset_of(header - reader.tensors().data())};
  }
}

void SavedCheckpoint::open_tables(const std::filesystem::path& folder, const Manifest& manifest) {
  chain_ = TableChain{.checkpoint = folder, .tables = manifest.tables};
  std::vector<std::filesystem::path> paths(manifest.table_files());
  for (std::size_t number = 0; number < paths.size(); ++number) {
    const std::string name = table_file_name(number);
    paths[number] = folder / name;
    chain_->files.push_back({manifest.files.at(name), version_of(AT_FDCWD, paths[number])});
  }
  tables_ = SavedTables(manifest.tables, paths);
}

std::map<std::string, std::uint64_t> SavedCheckpoint::states() const {
  std::map<std::string, std::uint64_t> sizes;
  for (const auto& [name, file] : states_) sizes[name] = file->size();
  return sizes;
}

const std::vector<float>& SavedCheckpoint::reordered(const ArrayId& array,
                                                     const TensorLayout& layout,
                                                     std::uint64_t first) {
  // The servers each read their own run of chunks, in every array of one key.
  constexpr std::uint64_t kMostElements = std::uint64_t{16} << 20;
  if (std::exchange(reordered_as_, layout) != layout) reordered_.clear();
  if (const auto found = reordered_.find({array, first}); found != reordered_.end())
    return found->second;
  const std::uint64_t most = elements_to_reorder(layout);
  const bool other_key = !reordered_.empty() && reordered_.begin()->first.first.key != array.key;
  if (other_key || reordered_.size() >= std::max<std::uint64_t>(kMostElements / most, 4))
    reordered_.clear();
  std::vector<float> in_file(std::min(most, element_count(layout.shape) - first));
  const Place& place = arrays_.at(array);
  place.file->read(place.offset + first * sizeof(float),
                   std::as_writable_bytes(std::span(in_file)));
  std::vector<float> values(in_file.size());
  to_memory_order(layout_of_part(layout, values.size()), in_file, values);
  return reordered_[{array, first}] = std::move(values);
}

Payload SavedCheckpoint::read(const ArrayId& array, const TensorLayout& layout,
                              std::uint32_t chunk) {
  const std::uint64_t first = chunk * kChunkElements;
  const auto values = std::make_shared<std::vector<float>>(
      std::min(kChunkElements, element_count(layout.shape) - first));
  if (!is_reordered(layout)) {
    const Place& place = arrays_.at(array);
    place.file->read(place.offset + first * sizeof(float),
                     std::as_writable_bytes(std::span(*values)));
    return {*values, values};
  }
  for (std::span<float> rest = *values; !rest.empty();) {
    const std::uint64_t next = first + values->size() - rest.size();
    const std::uint64_t within = next % elements_to_reorder(layout);
    const auto part = std::span(reordered(array, layout, next - within)).subspan(within);
    const std::size_t count = std::min(part.size(), rest.size());
    std::copy_n(part.begin(), count, rest.begin());
    rest = rest.subspan(count);
  }
  return {*values, values};
}

std::string SavedCheckpoint::read_state(const std::string& name, std::uint64_t offset,
                                        std::uint64_t bytes) const {
  return bytes_from(*states_.at(name), offset, bytes);
}

std::uint64_t SavedCheckpoint::count_infinities() {
  NonfiniteCount count;
  for (std::size_t index = 0; index < outline_.keys.size(); ++index) {
    const ManifestKey& key = outline_.keys[index];
    for (std::uint32_t chunk = 0; chunk < key.counts.size(); ++chunk) {
      if (key.counts[chunk].rule == UpdateRule::kAssign)
        count.add(read({index}, {key.layout.shape}, chunk).values);
    }
  }
  for (const ManifestTable& table : outline_.tables) count.infinities += table.nonfinite;
  return count.infinities;
}

}  // namespace paceline
