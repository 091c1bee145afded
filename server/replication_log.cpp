#include "server/replication_log.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

// A fill takes the link when nothing else wants it, and this often in any case.
constexpr std::uint64_t kMessagesPerCopy = 4;
// So that a change never waits behind many of them at the backup.
constexpr std::uint64_t kMostCopiesOut = 32;

std::uint64_t words_in(const LogEntry& entry) {
  std::uint64_t words = 0;
  for (const Payload& frame : entry.payloads) words += frame.values.size();
  return words;
}

// Records without frames count too, or there would be no end to them.
std::uint64_t room_for(const LogEntry& entry) {
  return std::max<std::uint64_t>(words_in(entry), kMessageElements / kMessageChunks);
}

}  // namespace

bool ReplicationLog::Backup::has(ChunkId chunk) const {
  return !fill || chunk.key >= fill->slots.size() ||
         std::tie(chunk.key, chunk.slot) < std::tie(next_copy.key, next_copy.slot);
}

void ReplicationLog::Backup::enqueue(const std::shared_ptr<Slot>& slot) {
  ++slot->awaited;
  unsent.push_back(slot);
}

void ReplicationLog::Backup::enqueue_own(LogEntry entry) {
  enqueue(std::make_shared<Slot>(Slot{std::move(entry)}));
}

bool ReplicationLog::Backup::enqueue_next_rows() {
  if (rows.empty()) return false;
  enqueue_own(std::move(rows.front()));
  rows.pop_front();
  return true;
}

void ReplicationLog::add_backup(std::uint32_t server, std::optional<Fill> fill) {
  Backup& backup = backups_[server];
  if (!fill) return;
  for (LogEntry& entry : std::exchange(fill->beginning, {})) backup.enqueue_own(std::move(entry));
  backup.fill = std::move(fill);
}

void ReplicationLog::remove_backup(std::uint32_t server) {
  const auto backup = backups_.extract(server);
  for (const auto* slots : {&backup.mapped().unsent, &backup.mapped().unapplied}) {
    for (const std::shared_ptr<Slot>& slot : *slots) --slot->awaited;
  }
}

bool ReplicationLog::lacks_rows(std::uint32_t server) const {
  const auto backup = backups_.find(server);
  if (backup == backups_.end()) return false;
  const std::optional<Fill>& fill = backup->second.fill;
  return fill && fill->lacks_rows;
}

bool ReplicationLog::has_room_for_rows(std::uint32_t server) const {
  return backups_.at(server).row_words_out < kMostCopiesOut * kChunkElements;
}

void ReplicationLog::add_rows(std::uint32_t server, LogEntry copy) {
  Backup& backup = backups_.at(server);
  backup.row_words_out += room_for(copy);
  backup.rows.push_back(std::move(copy));
}

void ReplicationLog::offer(int priority, LogEntry change) {
  const ChunkId chunk = chunk_of(change.header.change());
  const auto needs_it = [&](const auto& each) { return each.second.has(chunk); };
  if (std::ranges::none_of(backups_, needs_it)) return append(std::move(change));
  waiting_.push(priority, std::move(change));
}

void ReplicationLog::append(LogEntry entry) {
  const auto& slot = ordered_.emplace_back(std::make_shared<Slot>(Slot{std::move(entry)}));
  const wire::LogRecord& record = slot->entry.header;
  const bool changes_rows = record.has_table_change() || record.has_restored_table();
  for (auto& [server, backup] : backups_) {
    // The copies lack it, and would undo it.
    while (changes_rows && backup.enqueue_next_rows()) continue;
    if (!record.has_change() || backup.has(chunk_of(record.change()))) backup.enqueue(slot);
  }
}

bool ReplicationLog::order_next() {
  if (waiting_.empty()) return false;
  append(std::move(waiting_.top()));
  waiting_.pop();
  return true;
}

std::uint64_t ReplicationLog::seal() {
  while (order_next()) continue;
  return taken_ + ordered_.size();
}

bool ReplicationLog::continue_fill(Backup& backup) {
  if (backup.enqueue_next_rows()) return true;
  if (!backup.fill || backup.copies_out == kMostCopiesOut) return false;
  const std::vector<std::uint32_t>& slots = backup.fill->slots;
  ChunkId& next = backup.next_copy;
  while (next.key < slots.size() && next.slot == slots[next.key]) next = {next.key + 1, 0};
  if (next.key == slots.size()) {
    if (backup.fill->lacks_rows) return false;
    LogEntry end;
    end.header.mutable_fill_end();
    backup.enqueue_own(std::move(end));
    backup.fill.reset();
    return true;
  }
  backup.enqueue_own(backup.fill->copy(next));
  ++backup.copies_out;
  // The backup was spared these, and the copy lacks them.
  for (const std::shared_ptr<Slot>& slot : ordered_) {
    const wire::LogRecord& record = slot->entry.header;
    if (record.has_change() && chunk_of(record.change()) == next) backup.enqueue(slot);
  }
  ++next.slot;
  return true;
}

std::optional<Packet<wire::LogRecords>> ReplicationLog::next_message(std::uint32_t server,
                                                                     std::uint64_t most_words) {
  Backup& backup = backups_.at(server);
  if (backup.unsent.empty() && backup.messages % kMessagesPerCopy == 0) continue_fill(backup);
  Packet<wire::LogRecords> packet;
  for (std::uint64_t words = 0; words < most_words;) {
    if (backup.unsent.empty()) {
      if (order_next() || continue_fill(backup)) continue;
      break;
    }
    const LogEntry& entry = backup.unsent.front()->entry;
    words += room_for(entry);
    if (words > most_words && !packet.header.records().empty()) break;
    wire::LogRecord& record = *packet.header.add_records() = entry.header;
    record.set_frames(entry.payloads.size());
    packet.payloads.insert(packet.payloads.end(), entry.payloads.begin(), entry.payloads.end());
    bytes_sent_ += words_in(entry) * sizeof(float);
    backup.unapplied.push_back(std::move(backup.unsent.front()));
    backup.unsent.pop_front();
  }
  if (packet.header.records().empty()) return std::nullopt;
  ++backup.messages;
  return packet;
}

void ReplicationLog::on_applied(std::uint32_t server, std::uint64_t records) {
  Backup& backup = backups_.at(server);
  if (records > backup.unapplied.size()) fail("server {} answered out of turn", server);
  for (; records > 0; --records) {
    Slot& slot = *backup.unapplied.front();
    --slot.awaited;
    if (slot.entry.header.has_copy()) --backup.copies_out;
    if (slot.entry.header.has_table_copy()) backup.row_words_out -= room_for(slot.entry);
    backup.unapplied.pop_front();
  }
}

bool ReplicationLog::awaits(std::uint32_t server) const {
  return !backups_.at(server).unapplied.empty();
}

const LogEntry* ReplicationLog::next_committed() {
  if (ordered_.empty() && backups_.empty()) order_next();
  return !ordered_.empty() && ordered_.front()->awaited == 0 ? &ordered_.front()->entry : nullptr;
}

LogEntry ReplicationLog::take() {
  LogEntry entry = std::move(ordered_.front()->entry);
  ordered_.pop_front();
  ++taken_;
  return entry;
}

}  // namespace paceline
