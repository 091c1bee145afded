#include "scheduler/job/shard_orders.h"

#include <utility>

#include "common/protocol/checkpoint_part.h"

namespace paceline {

wire::ToMember* ShardOrders::to(int shard) {
  const Member& primary = placement_.primary(shard);
  if (primary.dismissed) return nullptr;
  wire::ToMember& order = outbox_.to(primary.peer);
  *order.mutable_to_shard() = placement_.stamp(shard);
  return &order;
}

void ShardOrders::transmit(int shard, const Packet<wire::CheckpointPart>& packet) {
  wire::ToMember* order = to(shard);
  if (order == nullptr) return;
  *order->mutable_checkpoint() = packet.header;
  outbox_.orders.back().payloads = packet.payloads;
}

void ShardOrders::send(int shard, const wire::CheckpointPart& part, std::vector<Payload> payloads) {
  Packet<wire::CheckpointPart> packet{part, std::move(payloads)};
  transmit(shard, packet);
  if (holds_values(part)) unapplied_[shard].push_back(std::move(packet));
}

void ShardOrders::send_finish(int shard) {
  if (wire::ToMember* order = to(shard)) *order->mutable_finish() = finish_.value();
}

void ShardOrders::read_rows(int shard, wire::TableRequests requests) {
  if (wire::ToMember* order = to(shard)) *order->mutable_read_rows() = std::move(requests);
}

void ShardOrders::finish(const wire::Finish& finish) {
  held_finish_ = finish;
  hold_finish(holds_finish_);
}

void ShardOrders::hold_finish(bool held) {
  holds_finish_ = held;
  if (held || !held_finish_) return;
  finish_ = std::exchange(held_finish_, std::nullopt);
  for (int shard = 0; shard < placement_.map().shards_size(); ++shard) {
    unreported_.insert(shard);
    send_finish(shard);
  }
}

void ShardOrders::on_answer(int shard, const wire::ToScheduler& message) {
  if (message.has_shard()) unreported_.erase(shard);
  if (message.checkpoint().applied() && !unapplied_[shard].empty()) unapplied_[shard].pop_front();
}

void ShardOrders::on_new_epoch(int shard) {
  for (const auto& packet : unapplied_[shard]) transmit(shard, packet);
  if (unreported_.contains(shard)) send_finish(shard);
}

}  // namespace paceline
