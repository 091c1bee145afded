#include "scheduler/checkpoint/checkpoint_draft.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/chunk_layout.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/update_kernels.h"
#include "scheduler/checkpoint/checkpoint_format.h"
#include "scheduler/checkpoint/model_gist.h"

namespace paceline {
namespace {

std::uint32_t sum_of_bytes(std::span<const std::byte> bytes) {
  return std::accumulate(
      bytes.begin(), bytes.end(), std::uint32_t{0},
      [](auto sum, std::byte byte) { return sum + std::to_integer<std::uint32_t>(byte); });
}

}  // namespace

CheckpointDraft::CheckpointDraft(const std::filesystem::path& folder,
                                 std::function<void()> on_progress)
    : path_(folder),
      folder_(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)),
      on_progress_(std::move(on_progress)) {
  if (!folder_) fail_errno("cannot write to {}", folder.string());
}

CheckpointDraft::File& CheckpointDraft::open(const std::string& name) {
  if (const auto found = files_.find(name); found != files_.end()) return found->second;
  File file{name, FileDescriptor(::openat(folder_.get(), name.c_str(),
                                          O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666))};
  if (!file.descriptor) fail_errno("cannot write {}", path_of(file));
  return files_[name] = std::move(file);
}

void CheckpointDraft::put(File& file, std::uint64_t offset,
                          std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written =
        ::pwrite(file.descriptor.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) {
      file.write_failed = true;
      fail_errno("cannot write {}", path_of(file));
    }
    bytes = bytes.subspan(written);
    offset += written;
  }
  file.size = std::max(file.size, offset);
  on_progress_();
}

// For bytes that nothing overwrites.
void CheckpointDraft::put_once(File& file, std::uint64_t offset,
                               std::span<const std::byte> bytes) const {
  put(file, offset, bytes);
  file.byte_sum += sum_of_bytes(bytes);
}

void CheckpointDraft::put_text(const std::string& name, const std::string& text) {
  File& file = open(name);
  file.byte_sum = 0;
  put_once(file, 0, std::as_bytes(std::span(text)));
}

void CheckpointDraft::get(const File& file, std::uint64_t offset,
                          std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        ::pread(file.descriptor.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_errno("cannot read {}", path_of(file));
    if (count == 0) fail("{} was cut short while it was written", path_of(file));
    bytes = bytes.subspan(count);
    offset += count;
  }
  on_progress_();
}

void CheckpointDraft::write(const checkpoint_write::Plan& plan) {
  weights_.resize(plan.outline.keys.size());
  finite_state_.resize(plan.outline.keys.size(), true);
  if (!plan.outline.tables.empty()) tables_.emplace(folder_.get(), plan.outline.tables);
  try {
    for (const char* name : {kKeysFile, kOptimizerFile, kResidualsFile})
      plan_file(name, plan.outline);
  } catch (const Error&) {
    // Room that is of no use to this checkpoint may be to others.
    for (const char* name : {kKeysFile, kOptimizerFile, kResidualsFile}) {
      files_.erase(name);
      ::unlinkat(folder_.get(), name, 0);
    }
    throw;
  }
}

void CheckpointDraft::plan_file(const std::string& name, const CheckpointOutline& outline) {
  std::vector<TensorHeader> tensors;
  std::vector<Place*> places;
  for (const ArrayId& array : arrays_of(outline.keys)) {
    if (file_of(array, kKeysFile) != name) continue;
    const ManifestKey& key = outline.keys[array.key];
    tensors.push_back({tensor_name_of(array, key), "F32", shape_in_file(key.layout)});
    places.push_back(&arrays_[array]);
    if (name != kKeysFile || key.counter_name.empty()) continue;
    tensors.push_back({key.counter_name, "I64", {}});
    places.push_back(&counters_[array.key]);
  }
  if (tensors.empty()) return;
  const SafetensorsPlan plan =
      plan_safetensors(tensors, name == kKeysFile ? model_gist(outline.model_json) : "");
  File& file = open(name);
  reserve(file, plan);
  for (std::size_t index = 0; index < places.size(); ++index)
    *places[index] = {&file, plan.offsets[index]};
}

void CheckpointDraft::reserve(File& file, const SafetensorsPlan& plan) const {
  const auto size = static_cast<off_t>(file.size = plan.size);
  // A disk that is too full says so at once, unless its file system cannot reserve room.
  const bool full =
      ::fallocate(file.descriptor.get(), 0, 0, size) != 0 && (errno == ENOSPC || errno == EDQUOT);
  if (full || ::ftruncate(file.descriptor.get(), size) != 0)
    fail_errno("cannot write {}", path_of(file));
  put_once(file, 0, std::as_bytes(std::span(plan.prefix)));
}

void CheckpointDraft::write(const checkpoint_write::TablePlan& plan) {
  const SafetensorsPlan layout = tables().lay_out(plan);
  const std::string name = tables().file_name();
  tables().free_name();
  try {
    File& file = open(name);
    reserve(file, layout);
    for (std::size_t table = 0; table < plan.partitions.size(); ++table) {
      put_once(file, tables().offset_of_partitions(table),
               std::as_bytes(std::span(plan.partitions[table])));
    }
  } catch (const Error&) {
    files_.erase(name);
    ::unlinkat(folder_.get(), name.c_str(), 0);
    throw;
  }
}

void CheckpointDraft::write(const checkpoint_write::TableField& field) {
  std::vector<float> joined;
  for (const Payload& frame : field.frames)
    joined.insert(joined.end(), frame.values.begin(), frame.values.end());
  put_once(files_.at(tables().file_name()), tables().offset_of(field),
           std::as_bytes(std::span(joined)));
  tables().inspect(field);
}

void CheckpointDraft::write(const checkpoint_write::Values& values) {
  const auto& [array, chunk, payload] = values;
  const Place& place = arrays_.at(array);
  put_once(*place.file, place.offset + chunk * kChunkElements * sizeof(float),
           std::as_bytes(payload.values));
  if (array.residual) return;
  if (array.number == 0) {
    weights_[array.key].add(payload.values);
  } else if (!all_finite(payload.values)) {
    finite_state_[array.key] = false;
  }
}

void CheckpointDraft::write(const checkpoint_write::StateBytes& state) {
  File& file = open(file_of_state(state.name));
  std::uint64_t done = 0;
  std::uint32_t sum = 0;
  for (const Payload& frame : state.frames) {
    const std::size_t count = std::min(frame.values.size_bytes(), state.bytes - done);
    const std::span<const std::byte> bytes = std::as_bytes(frame.values).first(count);
    put(file, state.offset + done, bytes);
    sum += sum_of_bytes(bytes);
    done += count;
  }
  file.byte_sum += sum;
}

Nonfinite CheckpointDraft::nonfinite(const CheckpointOutline& outline) const {
  const bool network = !outline.model_json.empty();
  Nonfinite found = tables_ ? tables_->nonfinite() : Nonfinite();
  for (std::size_t index = 0; index < outline.keys.size(); ++index) {
    const ManifestKey& key = outline.keys[index];
    const auto any_chunk = [&](auto holds) {
      return network || std::ranges::any_of(key.counts, holds);
    };
    if (weights_[index].is_divergence(
            any_chunk([](const UpdateCounts& counts) { return counts.updates > 0; }),
            any_chunk(
                [](const UpdateCounts& counts) { return counts.rule != UpdateRule::kAssign; })))
      return {fmt::format("key '{}' holds a NaN or an infinity", key.name)};
    if (!finite_state_[index])
      return {
          fmt::format("the optimizer's state of key '{}' holds a NaN or an infinity", key.name)};
    found.infinities += weights_[index].infinities;
  }
  return found;
}

Checksum CheckpointDraft::seal(const File& file) const {
  Checksum checksum;
  std::uint32_t sum = 0;
  for (std::vector<std::byte> buffer; checksum.bytes < file.size; checksum.add(buffer)) {
    buffer.resize(std::min<std::uint64_t>(std::uint64_t{1} << 20, file.size - checksum.bytes));
    // The disk can work while the file is read. One call for all would look like a stall.
    ::sync_file_range(file.descriptor.get(), static_cast<off_t>(checksum.bytes), std::ssize(buffer),
                      SYNC_FILE_RANGE_WRITE);
    get(file, checksum.bytes, buffer);
    if (file.write_failed) sum += sum_of_bytes(buffer);
  }
  // NFS tells one write of an earlier one's failure, and has dropped that. The checksum would then
  // vouch for zeros.
  if (file.write_failed && sum != file.byte_sum)
    fail("{} has lost some of what was written before its disk failed", path_of(file));
  // A second try may succeed although the values are gone, so this is no SystemError.
  if (::fsync(file.descriptor.get()) != 0)
    fail("cannot write {}: {}", path_of(file), std::generic_category().message(errno));
  return checksum;
}

void CheckpointDraft::write(const checkpoint_write::Finish& finish) {
  const CheckpointOutline& outline = finish.outline;
  try {
    for (const auto& [array, place] : arrays_) {
      if (reordered_) break;
      File& file = *place.file;
      reorder_in_file(
          outline.keys[array.key].layout, place.offset,
          [&](std::uint64_t offset, std::span<std::byte> bytes) { get(file, offset, bytes); },
          [&](std::uint64_t offset, const std::vector<float>& values) {
            put(file, offset, std::as_bytes(std::span(values)));
          });
    }
    reordered_ = true;
  } catch (const Error& error) {
    throw Error(error.what());  // it cannot be done again
  }
  for (; !counters_.empty(); counters_.erase(counters_.begin())) {
    const auto& [key, place] = *counters_.begin();
    const std::vector<UpdateCounts>& counts = outline.keys[key].counts;
    const std::uint64_t updates = counts.empty() ? 0 : counts.front().updates;
    put_once(*place.file, place.offset, std::as_bytes(std::span(&updates, 1)));
  }
  for (const auto& [name, text] : {std::pair{kModelFile, &outline.model_json},
                                   {kProgramFile, &outline.program_state},
                                   {kHistoryFile, &outline.history}}) {
    if (!text->empty()) put_text(name, *text);
  }
  const auto keys = files_.find(kKeysFile);
  if (keys != files_.end() && keys->second.name == kKeysFile && !files_.contains(kWeightsFile)) {
    if (::renameat(folder_.get(), kKeysFile, folder_.get(), kWeightsFile) != 0)
      fail_errno("cannot write {}", path_of(keys->second));
    keys->second.name = kWeightsFile;
  }
  for (const auto& [first_name, file] : files_) {
    if (file.name == kManifestFile || sealed_.contains(file.name)) continue;
    const Checksum checksum = seal(file);
    sealed_[file.name] = checksum;
    bytes_ += checksum.bytes;
  }

  Manifest manifest{outline.step, outline.settings, sealed_, outline.keys};
  for (ManifestKey& key : manifest.keys) {
    if (std::ranges::adjacent_find(key.counts, std::not_equal_to()) == key.counts.end())
      key.counts.resize(1);
  }
  if (tables_) chain_ = tables_->complete(manifest);
  put_text(kManifestFile, format_manifest(manifest));
  bytes_ += seal(open(kManifestFile)).bytes;
  ::fsync(folder_.get());  // as in sync_folder
}

}  // namespace paceline
