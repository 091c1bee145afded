#include "scheduler/export/table_export.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/base/error.h"
#include "common/base/signal_free_thread.h"
#include "common/base/units.h"
#include "common/program/console.h"

namespace paceline {
namespace {

constexpr std::uint64_t kMostUnwrittenRowBytes = std::uint64_t{16} << 20;

// The rest is left for the last checkpoint, the logs and the user.
double room_for_model(const std::filesystem::path& run) {
  constexpr double kShareOfDisk = 0.9;
  constexpr double kRoomIfUnknown = 1e12;
  std::error_code error;
  const std::filesystem::space_info disk = std::filesystem::space(run, error);
  return error || disk.capacity == 0 ? kRoomIfUnknown
                                     : kShareOfDisk * static_cast<double>(disk.available);
}

}  // namespace

TableExport::TableExport(std::shared_ptr<RunDisk> disk, std::vector<ExportedTable> tables,
                         int shards, Rest rest, std::shared_ptr<Wakeup> wakeup)
    : disk_(std::move(disk)),
      wakeup_(std::move(wakeup)),
      description_(rest.description),
      rows_(std::move(tables), shards) {
  const auto task =
      std::make_shared<std::packaged_task<Survey()>>([rest = std::move(rest), run = disk_->path()] {
        Survey survey{rest.file.empty() ? rest.tensors : SafetensorsReader(rest.file).tensors()};
        // The keys' own file has yet to be written.
        const auto size = static_cast<double>(plan_safetensors(survey.tensors).size);
        survey.room = room_for_model(run) - (rest.file.empty() ? 2 : 1) * size;
        return survey;
      });
  survey_ = task->get_future();
  signal_free_thread([task, wakeup = wakeup_] {
    (*task)();
    wakeup->signal();
  }).detach();
}

void TableExport::plan(Survey survey) {
  constexpr std::uint64_t kNotableBytes = 1'000'000'000;
  for (const std::string& warning : fit_tables(rows_.tables(), survey.tensors, survey.room))
    warn(warning);
  tensors_ = std::move(survey.tensors);
  const std::size_t others = tensors_.size();
  for (const ExportedTable& table : rows_.tables()) {
    for (TensorHeader& tensor : table.tensors()) tensors_.push_back(std::move(tensor));
  }
  plan_ = plan_safetensors(tensors_, description_);
  rows_.place(std::span(plan_.offsets).subspan(others));
  file_.emplace(disk_, plan_.size, wakeup_).write(piece_of(0, plan_.prefix));
  if (plan_.size >= kNotableBytes)
    remark(
        fmt::format("Writing the model, which takes {} with its tables", format_bytes(plan_.size)));
}

void TableExport::receive(const wire::RowAnswer& answer, std::span<const Payload> frames) {
  try {
    for (FilePiece& piece : rows_.add(answer, frames)) file_.value().write(std::move(piece));
  } catch (const Error& error) {
    error_ = error.what();
  }
}

void TableExport::steer(Job& job) {
  if (!needs_servers()) return;
  try {
    if (!file_ && !rows_.awaits_answers() &&
        survey_.wait_for(Seconds(0)) == std::future_status::ready) {
      plan(survey_.get());
    }
  } catch (const Error& error) {
    error_ = error.what();
    return;
  }
  const DraftWriter::Progress progress = file_ ? file_->progress() : DraftWriter::Progress();
  error_ = progress.error;
  const bool has_room = progress.given - progress.written <= kMostUnwrittenRowBytes;
  for (auto& [shard, message] : rows_.take_requests(has_room && error_.empty()))
    job.read_rows(shard, std::move(message));
}

WeightsDraft& TableExport::complete(const WeightsDraft* rest) {
  constexpr std::uint64_t kPieceBytes = std::uint64_t{1} << 20;
  if (!error_.empty()) fail("the model was not saved: {}", error_);
  invariant(!needs_servers(), "the servers stay until the tables are read");
  WeightsDraft& file = file_.value().finish();
  if (rest == nullptr) return file;
  std::map<std::string_view, std::uint64_t> offsets;
  for (std::size_t index = 0; index < tensors_.size(); ++index)
    offsets[tensors_[index].name] = plan_.offsets[index];
  const SafetensorsReader reader(rest->contents());
  const InputFile input(rest->contents());
  for (std::size_t index = 0; index < reader.tensors().size(); ++index) {
    const std::uint64_t begin = reader.offset_of(index);
    const std::uint64_t end =
        index + 1 < reader.tensors().size() ? reader.offset_of(index + 1) : input.size();
    for (std::uint64_t at = begin; at < end; at += kPieceBytes) {
      std::vector<std::byte> bytes(std::min(kPieceBytes, end - at));
      input.read(at, bytes);
      file.write(piece_of(offsets.at(reader.tensors()[index].name) + at - begin, std::move(bytes)));
    }
  }
  file.sync();
  return file;
}

void TableExport::discard() {
  if (file_) file_->discard();
}

}  // namespace paceline
