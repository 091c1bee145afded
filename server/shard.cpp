#include "server/shard.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/checkpoint_part.h"
#include "common/protocol/wire_conversion.h"

namespace paceline {

Shard::Shard(const wire::ToMember& welcome, std::uint64_t memory_limit, int threads)
    : rank_(static_cast<int>(welcome.welcome().rank())),
      sync_(welcome.welcome().mode() == wire::SYNC),
      stamp_(welcome.stamp()),
      memory_limit_(memory_limit),
      checkpoint_terms_(welcome.welcome().checkpoints()),
      layout_(welcome.welcome().servers_size()),
      workers_(welcome.welcome().workers(), stamp_.generation()),
      batch_(threads, *pool_),
      collectives_(workers_, stamp_, log_, welcome.welcome().has_shard_map()),
      outer_({&keys_, &stamp_, &workers_, &rounds_, &log_, &totals_},
             !sync_ || welcome.welcome().min_workers() > 0),
      tables_({&stamp_, &workers_, &log_, &batch_.team(),
               [this](std::uint32_t key) { snapshots_.note_change(key, keys_); }},
              partitions_of(rank_, layout_.servers()), sync_),
      snapshots_(welcome.welcome().checkpoints(), memory_limit, tables_.stored()) {
  rounds_.widen(workers_.ranks());
}

void Shard::attach(const wire::Attachment& attachment, std::span<std::byte> memory,
                   std::shared_ptr<const void> owner) {
  if (attachment.job() != stamp_.job()) fail<StrayMessage>("the memory belongs to another job");
  workers_.attach(attachment, memory, std::move(owner));
}

void Shard::receive(Packet<wire::ToServer> packet) {
  const wire::ToServer& header = packet.header;
  if (header.stamp().job() != stamp_.job() || header.stamp().generation() > stamp_.generation()) {
    fail<StrayMessage>("it belongs to another job");
  }
  WorkerState& worker = workers_.of_sender(header.worker(), header.stamp().generation());
  if (header.stamp().sequence() != worker.received++) {
    fail("messages from worker {} were lost", header.worker());
  }
  stamp_.set_step(std::max(stamp_.step(), header.stamp().step()));
  if (!worker.joining) {
    // Keys that were declared to an earlier primary belong to any checkpoint that follows.
    if (header.redeclares()) on_declaration(header);
    if (takes_repeats_) snapshots_.lost(header.lost_snapshot(), header.lost_mark());
    snapshots_.on_markers(header, keys_);
    if (header.has_declaration() && !header.redeclares()) on_declaration(header);
  }
  totals_.add_received(packet);
  if (header.has_collective()) {
    if (worker.joining) fail("cannot serve worker {}: it has not entered the job", header.worker());
    collectives_.receive(header.worker(), header.collective(), std::move(packet.payloads));
    return require_rounds_can_end();
  }
  try {
    if (!header.outer().empty()) {
      outer_.receive(packet);
      return require_rounds_can_end();
    }
    if (header.has_tables()) {
      tables_.receive(packet);
      return require_rounds_can_end();
    }
    RequestReader reader(static_cast<int>(header.worker()), packet.payloads, worker.segments,
                         worker.joining);
    for (const wire::Request& request : header.requests()) record(request, reader);
    reader.finish();
  } catch (const Error& error) {
    fail("cannot serve worker {}: {}", header.worker(), error.what());
  }
}

LogEntry Shard::stamped(LogEntry entry) const {
  entry.header.set_generation(stamp_.generation());
  return entry;
}

void Shard::on_declaration(const wire::ToServer& header) {
  if (layouts_.contains(header.declaration().layout())) return;
  LogEntry entry;
  wire::Declaration& fresh = *entry.header.mutable_declaration() = header.declaration();
  if (header.redeclares()) {
    fresh.mutable_keys()->DeleteSubrange(0, std::min(fresh.keys_size(), declared_.keys_size()));
  }
  declare(fresh);
  if (!log_.has_backups()) return;
  ++declarations_in_log_;
  log_.append(std::move(entry));
}

void Shard::declare(const wire::Declaration& declaration) {
  declared_.MergeFrom(declaration);
  snapshots_.declare(declaration);
  for (const wire::Key& declared : declaration.keys()) {
    const std::uint32_t number = layout_.add_key(element_count(layout_of(declared).shape));
    if (const std::uint64_t bytes = layout_.load(rank_) * sizeof(float); bytes > memory_limit_) {
      fail(
          "with key '{}' the shard takes {}, and only {} of memory is free.\n  Add servers on "
          "other hosts, or use a smaller model.",
          declared.name(), format_bytes(bytes), format_bytes(memory_limit_));
    }
    const bool exported = !declared.unsaved() || !declared.counter_name().empty();
    keys_.emplace_back(declared.name(), layout_, number, rank_, *pool_, exported);
    rounds_.add_key(keys_.back().slots());
    if (declared.has_table()) tables_.declare(number, declared);
    layouts_.insert(layout_.fingerprint());
  }
  if (declaration.layout() != layout_.fingerprint()) {
    fail("this server and the workers place chunks differently; are they the same build?");
  }
}

void Shard::record(const wire::Request& request, RequestReader& reader) {
  if (request.key() >= keys_.size()) fail("key {} was never initialised", request.key());
  const ShardKey& shard_key = keys_[request.key()];
  reader.begin(request, layout_.elements(request.key()));
  for (const std::uint32_t chunk : request.chunks()) {
    const ChunkId id{request.key(), shard_key.slot_of(chunk)};
    ChunkRequest chunk_request = reader.read(layout_.extent(request.key(), chunk));
    const RoundEntry& entry = rounds_.entry(id, chunk_request.terms->worker);
    if (takes_repeats_ && chunk_request.terms->pushes && request.round() + 1 == entry.applied) {
      chunk_request.answer_only();
    }
    const RequestTerms& terms = *chunk_request.terms;
    const bool in_round = sync_ && terms.pushes;
    if (entry.stage != RoundEntry::Stage::kIdle || (in_round && request.round() != entry.pushes)) {
      fail("its request for key '{}' is out of turn", shard_key.name());
    }
    if ((in_round && !ends_hold(terms.phase)) || (terms.pushes && terms.weight > 0)) {
      totals_.add_pushes(terms.contributors, rounds_.note_push(id));
    }
    if (rounds_.record(id, std::move(chunk_request), in_round, workers_.members())) {
      require_rounds_can_end();
    }
  }
}

void Shard::require_rounds_can_end() const {
  if (!workers_.departed()) return;
  for (const auto& open : {rounds_.find_open(), outer_.find_open(), tables_.find_open()}) {
    if (!open) continue;
    throw Error(missing_push_message(*workers_.departed(), keys_[open->key].name(), open->number));
  }
  if (const wire::Collective* call = collectives_.find_waiting()) {
    fail(
        "worker {} has finished, but others still wait for it in {}.\n  Every worker must make "
        "that call equally often.",
        *workers_.departed(), name_of(*call));
  }
}

bool Shard::work(std::uint64_t elements) {
  // Any answer tells a worker that its keys are known, so none comes before the backups know them.
  const auto has_turns = [this] { return rounds_.next() != nullptr && declarations_in_log_ == 0; };
  tables_.continue_fills();
  for (std::uint64_t done = 0; !snapshots_.forbids_changes();) {
    const bool committed = log_.next_committed() != nullptr;
    if (!committed && !tables_.has_turn() && !has_turns()) break;
    if (done >= elements) return true;
    if (committed) {
      done += apply_committed(elements - done);
    } else {
      done += tables_.has_turn() ? tables_.take_turn() : take_turns(elements - done);
    }
  }
  return false;
}

std::uint64_t Shard::take_turns(std::uint64_t elements) {
  const std::uint64_t done = batch_.gather(rounds_, keys_, elements);
  for (ChunkTask& task : batch_.tasks()) {
    if (!sync_) measure_staleness(task);
    if (log_.has_backups() && task.writes()) task.part = ChunkTask::Part::kDecide;
  }
  batch_.run(snapshots_, keys_);
  for (ChunkTask& task : batch_.tasks()) {
    if (task.part == ChunkTask::Part::kWhole) {
      queue_answers(task);
      continue;
    }
    totals_.add_shared(task.bytes_shared);
    if (task.phase() != Phase::kHold) ++rounds_.logged(task.turn.chunk);
    log_.offer(task.terms().priority, stamped(std::move(*task.change)));
  }
  return done;
}

std::uint64_t Shard::apply_committed(std::uint64_t elements) {
  const wire::LogRecord& next = log_.next_committed()->header;
  if (next.has_table_change() || next.has_table_copy()) return tables_.apply(log_.take());
  if (!next.has_change()) {
    if (is_primary_) {
      conclude(log_.take());
    } else {
      follow(log_.take());
    }
    return kChunkElements;
  }
  const std::uint64_t done = batch_.gather(log_, rounds_, workers_, keys_, elements);
  for (ChunkTask& task : batch_.tasks()) {
    task.async_workers = async_workers();
    if (is_primary_ && !task.is_outer() && task.phase() != Phase::kHold)
      --rounds_.logged(task.turn.chunk);
  }
  batch_.run(snapshots_, keys_);
  for (const ChunkTask& task : batch_.tasks()) {
    task.is_outer() ? outer_.on_applied(*task.change, task.coded_reply) : queue_answers(task);
  }
  return done;
}

// A primary has done what these records say as it wrote them, and only their answers are left.
void Shard::conclude(LogEntry entry) {
  if (entry.header.has_declaration()) {
    --declarations_in_log_;
  } else if (entry.header.has_restored() || entry.header.has_restored_table()) {
    reports_.emplace_back().header.mutable_checkpoint()->set_applied(true);
  } else {
    collectives_.answer(std::move(entry));
  }
}

void Shard::follow(LogEntry entry) {
  const wire::LogRecord& record = entry.header;
  if (record.has_declaration()) {
    declare(record.declaration());
  } else if (record.has_restored()) {
    restore_chunks(record.restored(), entry.payloads, keys_);
  } else if (record.has_restored_table()) {
    restore_table(record.restored_table(), entry.payloads, tables_.stored());
  } else if (record.has_copy()) {
    adopt_copy(entry, keys_, rounds_, workers_);
  } else if (record.has_fill_end()) {
    fill_has_ended_ = true;
  } else {
    collectives_.follow(std::move(entry));
  }
}

void Shard::add_backup(std::uint32_t server, bool filled) {
  if (filled) return log_.add_backup(server, std::nullopt);
  ReplicationLog::Fill fill{.copy = [this](ChunkId chunk) {
    return stamped(copy_chunk(chunk, keys_[chunk.key], rounds_, workers_.ranks()));
  }};
  for (const ShardKey& key : keys_) fill.slots.push_back(key.slots());
  if (!keys_.empty()) *fill.beginning.emplace_back().header.mutable_declaration() = declared_;
  for (LogEntry& entry : collectives_.list_for_fill()) fill.beginning.push_back(std::move(entry));
  fill.lacks_rows = !tables_.stored().empty();
  if (fill.lacks_rows) tables_.begin_fill(server);
  log_.add_backup(server, std::move(fill));
}

void Shard::forget_requests() {
  rounds_.forget_requests();
  collectives_.forget_requests();
  outer_.forget_requests();
  tables_.forget_requests();
  workers_.forget_replies();
}

void Shard::begin_epoch(bool is_primary) {
  snapshots_ = Snapshots(checkpoint_terms_, memory_limit_, tables_.stored());
  snapshots_.declare(declared_);
  while (!log_.empty()) apply_committed(std::numeric_limits<std::uint64_t>::max());
  tables_.begin_epoch();
  forget_requests();
  workers_.forget_messages();
  reports_.clear();
  is_primary_ = is_primary;
  takes_repeats_ = true;
}

void Shard::measure_staleness(ChunkTask& task) {
  task.async_workers = async_workers();
  const RequestTerms& terms = task.terms();
  const bool updates = terms.phase == Phase::kApply
                           ? task.held->has(task.holder())
                           : terms.phase == Phase::kAtOnce && terms.weight > 0;
  if (!terms.pushes || !updates) return;
  RoundEntry& entry = *task.entries.front();
  const ChunkId chunk = task.turn.chunk;
  const auto staleness = entry.lag.measure(
      task.shard_key->updates(chunk.slot) + rounds_.logged(chunk), task.async_workers);
  if (!staleness) return;
  totals_.add_staleness(*staleness);
  if (terms.optimizer.compensates_staleness) {
    entry.request.damping = damping(terms.optimizer, *staleness, task.async_workers);
  }
}

void Shard::queue_answers(const ChunkTask& task) {
  const auto [key, slot] = task.turn.chunk;
  const std::span<const float> weights = task.shard_key->weights(slot);
  totals_.add_shared(task.bytes_shared);
  for (RoundEntry* entry : task.entries) {
    const RequestTerms& terms = *entry->request.terms;
    if (terms.pushes) entry->applied = entry->pushes;
    Answer answer{
        .key = key, .chunk = task.shard_key->chunk(slot), .slot = slot, .squares = task.squares};
    if (terms.pulls && entry->request.target == nullptr) {
      answer.words =
          static_cast<std::uint32_t>(coded_words(coding_of(terms.reply_type), weights.size()));
      // A round's result can be lent: the next update needs this worker's next push, which it makes
      // only once it has the whole reply. What a dropped worker still gets no longer matters.
      if (task.turn.whole_round) {
        answer.frame = task.coded_reply.owner ? task.coded_reply : Payload{weights, pool_};
      }
    }
    workers_.find(terms.worker)->replies.push(terms.priority, std::move(answer));
  }
}

std::optional<Packet<wire::ToWorker>> Shard::next_reply(int rank, std::uint64_t most_words) {
  WorkerState* worker = workers_.find(rank);
  if (worker == nullptr) return std::nullopt;
  std::optional<Packet<wire::ToWorker>> packet = collectives_.next_answer(rank);
  const bool has_rows = declarations_in_log_ == 0;
  if (!packet && has_rows) packet = tables_.next_reply(rank, RowsDue::kNow, most_words);
  if (!packet) packet = next_chunks(rank, worker->replies, most_words);
  if (!packet && has_rows) packet = tables_.next_reply(rank, RowsDue::kLater, most_words);
  // A call comes unasked, and a worker drops what comes before it has heard of this epoch.
  if (!packet && !worker->left && worker->received > 0)
    packet = outer_.next_reply(rank, most_words);
  if (!packet) return std::nullopt;
  totals_.add_sent(*packet);
  wire::Stamp& stamp = *packet->header.mutable_stamp() = stamp_;
  stamp.set_generation(worker->since);
  stamp.set_sequence(worker->sent++);
  return packet;
}

std::optional<Packet<wire::ToWorker>> Shard::next_chunks(int rank, ReplyQueue& replies,
                                                         std::uint64_t most_words) {
  std::vector<TaskBatch::Read> reads;
  std::size_t frames = 0;
  auto packet = replies.next(std::max(most_words, layout_.bulk(rank_)), [&](Answer& answer) {
    const ChunkId chunk{answer.key, answer.slot};
    RoundEntry& entry = rounds_.entry(chunk, rank);
    if (answer.words > 0 && !answer.frame.owner) {
      reads.push_back({chunk, &entry, frames});
    } else {
      rounds_.release(entry);
    }
    if (answer.words > 0) ++frames;
    return std::move(answer.frame);
  });
  if (!reads.empty()) batch_.read(reads, keys_, async_workers(), packet.value().payloads);
  for (const TaskBatch::Read& read : reads) rounds_.release(*read.entry);
  return packet;
}

void Shard::set_membership(const wire::Membership& membership, std::uint64_t generation) {
  stamp_.set_generation(generation);
  for (const std::uint32_t rank : workers_.adopt(membership)) {
    // The others' rounds end with what is left. Its own values go even where they have arrived: if
    // it wakes, it may write to the memory that they lie in.
    rounds_.drop(rank);
    collectives_.drop(rank);
    outer_.drop(rank);
    tables_.drop(rank);
  }
  rounds_.widen(workers_.ranks());
  if (is_primary_) close_complete_rounds();
}

void Shard::close_complete_rounds() {
  rounds_.close_complete(workers_.members());
  collectives_.close_complete();
  outer_.close_complete();
  tables_.close_complete();
}

void Shard::adopt_workers(const WorkerTable& workers, std::uint64_t generation) {
  stamp_.set_generation(generation);
  workers_ = workers;
  workers_.forget_messages();
  rounds_.widen(workers_.ranks());
}

void Shard::restore(const wire::CheckpointPart& part, std::span<const Payload> frames) {
  LogEntry entry{.payloads = {frames.begin(), frames.end()}};
  try {
    if (part.has_table()) {
      restore_table(*entry.header.mutable_restored_table() = part.table(), frames,
                    tables_.stored());
    } else {
      restore_chunks(*entry.header.mutable_restored() = part.states(), frames, keys_);
    }
  } catch (const Error& error) {
    fail("cannot resume from the checkpoint: {}", error.what());
  }
  if (log_.has_backups() || !log_.empty()) log_.append(std::move(entry));
}

std::vector<Packet<wire::ToScheduler>> Shard::on_order(const wire::ToMember& order,
                                                       std::span<const Payload> frames) {
  std::vector<Packet<wire::ToScheduler>> reports;
  if (order.has_worker_left()) {
    workers_.mark_left(order.worker_left().rank());
    outer_.close_complete();
    require_rounds_can_end();
  } else if (order.has_checkpoint() && !holds_values(order.checkpoint())) {
    snapshots_.on_order(order.checkpoint(), keys_);
  } else if (order.has_checkpoint()) {
    restore(order.checkpoint(), frames);
    if (log_.empty()) reports.emplace_back().header.mutable_checkpoint()->set_applied(true);
  } else if (order.has_read_rows()) {
    reports = read_rows(tables_, order.read_rows());
  } else if (order.has_finish()) {
    snapshots_.abandon();
    if (order.finish().send_weights()) reports = final_weights(keys_, pool_);
    *reports.emplace_back().header.mutable_shard() = totals_.report(keys_, log_.bytes_sent());
    *reports.back().header.mutable_shard()->mutable_tables() = account_for_tables(tables_, rank_);
  }
  return reports;
}

void Shard::account(wire::ServerAccount& account) const {
  totals_.account(account);
  account.set_pushes(std::max(account.pushes(), static_cast<double>(most_table_pushes(tables_))));
  *account.mutable_tables() = account_for_tables(tables_, rank_);
}

}  // namespace paceline
