#include "server/snapshots.h"

#include <algorithm>
#include <utility>

#include "common/protocol/checkpoint_part.h"

namespace paceline {

Snapshots::Snapshots(const wire::CheckpointTerms& terms, std::uint64_t free_memory,
                     std::map<std::uint32_t, StoredTable>& tables)
    : tables_(&tables),
      window_(terms.window_bytes()),
      most_kept_(std::min(kMostKeptBytes, free_memory / 8)) {}

void Snapshots::declare(const wire::Declaration& declaration) {
  for (const wire::Key& key : declaration.keys()) transient_.push_back(key.transient());
}

void Snapshots::on_markers(const wire::ToServer& header, std::span<const ShardKey> keys) {
  if (header.snapshot() > number_ && !job_failed_) begin(header.snapshot(), cut_now(keys), keys);
  if (header.mark() <= mark_) return;
  // A shard that was a backup cannot tell what its first mark has been followed by.
  if (mark_ == 0) changed_ = mark_ = header.mark();
  const std::uint64_t kept = last_kept_step(header.mark() - 1) + 1;
  if (kept > std::exchange(mark_, header.mark())) to_keep_ = kept;
}

void Snapshots::lost(std::uint64_t snapshot, std::uint64_t mark) {
  mark_ = std::max(mark_, mark);
  changed_ = std::max(changed_, mark);
  if (to_keep_ <= mark) to_keep_ = 0;
  if (snapshot <= number_) return;
  number_ = snapshot;
  abandon();
  add_notice(snapshot).set_marker_lost(true);
}

std::unique_ptr<Snapshots::Cut> Snapshots::cut_now(std::span<const ShardKey> keys) const {
  return std::make_unique<Cut>(keys, transient_, TableCut(*tables_));
}

void Snapshots::begin(std::uint64_t number, std::unique_ptr<Cut> cut,
                      std::span<const ShardKey> keys) {
  number_ = number;
  sending_ = std::move(cut);
  sent_ = written_ = 0;
  told_of_room_ = false;
  sending_->tables.list(*add_notice(number).mutable_contents() = sending_->keys.contents(keys));
}

wire::CheckpointPart& Snapshots::add_notice(std::uint64_t number) {
  wire::CheckpointPart& part = *notices_.emplace_back().header.mutable_checkpoint();
  part.set_number(number);
  return part;
}

void Snapshots::on_order(const wire::CheckpointPart& order, std::span<const ShardKey> keys) {
  if (order.ask_held()) {
    job_failed_ = frozen_ = true;
    abandon();
    wire::HeldSteps& held = *add_notice(0).mutable_held();
    held.set_mark(mark_);
    held.set_changed(changed_);
    held.set_kept(kept_mark_);
  } else if (order.has_take()) {
    if (sending_ && order.number() == number_) return;
    const bool from_copy = order.take() != 0 && order.take() == std::exchange(kept_mark_, 0);
    begin(order.number(), from_copy ? std::move(kept_) : cut_now(keys), keys);
  } else if (order.gathered()) {
    frozen_ = false;
    if (order.number() >= number_) abandon();
    number_ = std::max(number_, order.number());
  } else if (order.number() == number_) {
    written_ = std::max(written_, order.written());
    if (sending_ && order.has_tables_wanted()) sending_->tables.want(order.tables_wanted());
  }
}

void Snapshots::note_change(std::uint32_t key, std::span<const ShardKey> keys) {
  if (transient_[key]) return;
  changed_ = mark_;
  if (to_keep_ != 0) keep(keys);
}

void Snapshots::keep(std::span<const ShardKey> keys) {
  kept_mark_ = std::exchange(to_keep_, 0);
  std::uint64_t bytes = ShardSnapshot::bytes_of(keys, transient_);
  for (const auto& [number, table] : *tables_) bytes += table.bytes();
  if (bytes > most_kept_) {
    kept_.reset();
    kept_mark_ = 0;
  } else if (kept_) {
    kept_->keys.renew(keys, transient_);
    kept_->tables = TableCut(*tables_);
  } else {
    kept_ = cut_now(keys);
  }
}

void Snapshots::preserve(std::uint32_t key, std::uint32_t slot, const ShardKey& shard_key) {
  if (sending_) sending_->keys.preserve(key, slot, shard_key);
  if (kept_) kept_->keys.preserve(key, slot, shard_key);
}

std::optional<Packet<wire::ToScheduler>> Snapshots::next_part(std::span<const ShardKey> keys) {
  if (out_of_room() && !std::exchange(told_of_room_, true))
    add_notice(number_).set_out_of_room(true);
  if (!notices_.empty()) {
    Packet<wire::ToScheduler> notice = std::move(notices_.front());
    notices_.erase(notices_.begin());
    return notice;
  }
  std::optional<Packet<wire::ToScheduler>> packet = sending_ ? next_of_cut(keys) : std::nullopt;
  if (!packet) return std::nullopt;
  packet->header.mutable_checkpoint()->set_number(number_);
  sent_ += bytes_in(packet->payloads);
  if (packet->header.checkpoint().last()) sending_.reset();
  return packet;
}

// Counts need no room, and come first, since every shard's rows wait for them.
std::optional<Packet<wire::ToScheduler>> Snapshots::next_of_cut(std::span<const ShardKey> keys) {
  std::optional<Packet<wire::TablePart>> part = sending_->tables.next_counts();
  if (!part) {
    if (window_ > 0 && sent_ >= written_ + window_) return std::nullopt;
    Packet<wire::ToScheduler> chunks = sending_->keys.next_part(keys);
    if (!chunks.header.checkpoint().last() || sending_->tables.done()) return chunks;
    part = sending_->tables.next_rows();
    if (!part) return std::nullopt;
  }
  Packet<wire::ToScheduler> packet{.payloads = std::move(part->payloads)};
  *packet.header.mutable_checkpoint()->mutable_table() = std::move(part->header);
  return packet;
}

}  // namespace paceline
