#include "scheduler/model_saver.h"

#include <algorithm>
#include <utility>

#include "scheduler/checkpoint/model_gist.h"

namespace paceline {
namespace {

// Of all servers together. Each has up to 1 MiB.
constexpr int kMostWaitingMessages = 64;

}  // namespace

ModelSaver::ModelSaver(std::shared_ptr<RunDisk> disk, int servers, bool alone)
    : disk_(std::move(disk)),
      servers_(servers),
      alone_(alone),
      // A lone worker's messages only borrow its weights.
      window_(alone ? 0 : std::max(1, kMostWaitingMessages / std::max(servers, 2))),
      collector_(servers),
      streamed_(disk_, wakeup_) {
  WeightsDraft::remove_leftovers(disk_->path());
}

DraftWriter& ModelSaver::collected() {
  if (!collected_) collected_.emplace(disk_, collector_.file_size(), wakeup_);
  return *collected_;
}

void ModelSaver::on_event(const job_event::Any& event) {
  if (const auto* received = std::get_if<job_event::Received>(&event)) {
    const Packet<wire::ToScheduler>& packet = received->packet;
    if (packet.header.has_model()) streamed_.receive(*received->from, packet);
    if (packet.header.has_rows() && tables_)
      tables_->receive(packet.header.rows(), packet.payloads);
    if (!packet.header.has_weights()) return;
    for (FilePiece& piece : collector_.add(packet.header.weights(), packet.payloads))
      collected().write(std::move(piece));
    if (!alone_) receipts_.push_back({received->from->peer, collected().progress().given});
  } else if (const auto* agreed = std::get_if<job_event::Agreed>(&event)) {
    const wire::Barrier& barrier = agreed->barrier;
    if (barrier.has_description()) collector_.describe(barrier.description().model_json());
    if (barrier.has_declaration()) collector_.declare(barrier.declaration());
    for (const wire::Key& key : barrier.declaration().keys()) {
      keys_.push_back(key);
      tables_are_due_ = tables_are_due_ || key.has_table();
    }
  } else if (const auto* moved = std::get_if<job_event::ShardMoved>(&event)) {
    if (tables_) tables_->on_shard_moved(moved->shard);
  } else if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
    streamed_.worker_lost(lost->worker);
  }
}

void ModelSaver::begin_tables() {
  TableExport::Rest rest{.source = {streamed_.begun(), streamed_.tables()}};
  std::vector<ExportedTable> tables = tables_to_export(keys_, rest.source);
  if (tables.empty()) return;
  if (streamed_.begun()) {
    if (!streamed_.is_whole()) return;  // `save` tells of it
    rest.file = streamed_.whole_draft().contents();
  } else {
    rest.tensors = collector_.tensors();
    rest.description = model_gist(collector_.description());
  }
  tables_.emplace(disk_, std::move(tables), servers_, std::move(rest), wakeup_);
}

void ModelSaver::steer_tables(Job& job) {
  if (job.phase() == JobPhase::kFinishing) {
    if (!streamed_.is_writing() && std::exchange(tables_are_due_, false) &&
        job.outcome().save_model) {
      begin_tables();
    }
    if (tables_) tables_->steer(job);
  }
  job.hold_finish(tables_are_due_ || (tables_ && tables_->needs_servers()));
}

void ModelSaver::answer(Job& job) {
  for (;; wait_readable(Seconds(1), {descriptor()})) {
    wakeup_->clear();
    for (auto& [peer, answer] : streamed_.take_answers()) job.send(peer, std::move(answer));
    steer_tables(job);
    const bool exports = tables_ && !job.ended() && tables_->waits_for_disk();
    if (!alone_ || !(streamed_.owes_answer() || exports)) break;
  }
  if (receipts_.empty()) return;
  // After a failure the servers may as well finish. `save` tells of it.
  const DraftWriter::Progress progress = collected().progress();
  while (!receipts_.empty() &&
         (receipts_.front().bytes <= progress.written || !progress.error.empty())) {
    wire::WeightsTaken taken;
    taken.set_messages(1);
    job.send(receipts_.front().peer, taken);
    receipts_.pop_front();
  }
}

SavedModel ModelSaver::publish(WeightsDraft& draft, const Nonfinite& nonfinite) const {
  SavedModel saved;
  draft.publish(
      [&](const std::filesystem::path& run, const WeightsDraft::Rename& rename) {
        saved = save_final_model(run, {collector_.description(), nonfinite, rename});
      },
      collector_.description());
  return saved;
}

SavedModel ModelSaver::save(bool wanted) {
  WeightsDraft* draft = nullptr;
  Nonfinite nonfinite;
  if (wanted && streamed_.begun()) {
    draft = &streamed_.whole_draft();
    nonfinite = find_nonfinite(draft->contents(), streamed_.may_be_nonfinite());
  } else if (wanted && !collector_.empty()) {
    draft = &collected().finish();
    collector_.complete(*draft);
    nonfinite = collector_.nonfinite();
  }
  if (tables_) {
    draft = &tables_->complete(draft);
    const Nonfinite in_tables = tables_->nonfinite();
    if (nonfinite.fault.empty()) nonfinite.fault = in_tables.fault;
    nonfinite.infinities += in_tables.infinities;
  }
  if (draft != nullptr) return publish(*draft, nonfinite);
  SavedModel saved;
  disk_->insist("the end of the run", [&](const auto& run) { saved = save_no_model(run); });
  return saved;
}

void ModelSaver::discard() {
  streamed_.discard();
  receipts_.clear();
  if (collected_) collected_->discard();
  if (tables_) tables_->discard();
}

}  // namespace paceline
