#include "server/replica.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"

namespace paceline {

wire::ShardStamp Replica::stamp_of(std::uint64_t epoch) const {
  wire::ShardStamp stamp;
  stamp.set_number(number_);
  stamp.set_epoch(epoch);
  return stamp;
}

void Replica::begin_epoch(std::uint64_t epoch, Role role) {
  for (const auto& each : std::exchange(backups_, {})) shard_.log().remove_backup(each.first);
  shard_.begin_epoch(role != Role::kBackup);
  epoch_ = epoch;
  role_ = role;
  answered_ = shard_.log().taken();
}

void Replica::lead(const wire::ShardMap::Placement& placement) {
  const bool takes_over = placement.epoch() != epoch_;
  if (takes_over) begin_epoch(placement.epoch(), Role::kServing);
  std::erase_if(backups_, [&](const auto& known) {
    const bool stays = std::ranges::any_of(placement.backups(), [&](const auto& backup) {
      return backup.server() == known.first && backup.epoch() == known.second;
    });
    if (!stays) shard_.log().remove_backup(known.first);
    return !stays;
  });
  for (const wire::ShardMap::Backup& backup : placement.backups()) {
    if (backups_.emplace(backup.server(), backup.epoch()).second) {
      shard_.add_backup(backup.server(), backup.filled());
    }
  }
  if (takes_over) shard_.close_complete_rounds();
  if (placement.handing_over() && role_ == Role::kServing) role_ = Role::kToStop;
}

void Replica::follow(const wire::ShardMap::Backup& pairing) {
  if (role_ == Role::kBackup && pairing.epoch() == epoch_) return;
  begin_epoch(pairing.epoch(), Role::kBackup);
  filled_ = pairing.filled();
}

void Replica::receive(Packet<wire::ToServer> packet) {
  if (packet.header.shard().epoch() != epoch_) return;
  if (packet.header.log().empty()) {
    // Otherwise the worker sends it again, in the next epoch.
    if (serves()) shard_.receive(std::move(packet));
  } else if (role_ == Role::kBackup) {
    receive_records(std::move(packet));
  }
}

void Replica::receive_records(Packet<wire::ToServer> packet) {
  wire::LogRecords records;
  if (!records.ParseFromString(packet.header.log())) fail("a primary sent a malformed log");
  std::span<Payload> frames = packet.payloads;
  for (wire::LogRecord& record : *records.mutable_records()) {
    if (record.frames() > frames.size()) fail("a primary sent a log with frames missing");
    const std::span<Payload> own = frames.first(record.frames());
    frames = frames.subspan(own.size());
    shard_.log().append(
        {std::move(record), {std::move_iterator(own.begin()), std::move_iterator(own.end())}});
  }
}

bool Replica::work(std::uint64_t elements) {
  // A checkpoint that is on its way would have to be taken again.
  if (role_ == Role::kToStop && !shard_.sends_snapshot()) {
    shard_.forget_requests();
    role_ = Role::kDraining;
  }
  return shard_.work(elements);
}

std::optional<Packet<wire::ToServer>> Replica::next_records(std::uint32_t server,
                                                            std::uint64_t most_words) {
  const auto backup = backups_.find(server);
  if (backup == backups_.end()) return std::nullopt;
  auto records = shard_.log().next_message(server, std::max(most_words, shard_.bulk()));
  if (!records) return std::nullopt;
  Packet<wire::ToServer> packet{.payloads = std::move(records->payloads)};
  *packet.header.mutable_shard() = stamp_of(backup->second);
  records->header.SerializeToString(packet.header.mutable_log());
  return packet;
}

void Replica::on_applied(std::uint32_t server, const wire::ToWorker& answer) {
  const auto backup = backups_.find(server);
  if (backup != backups_.end() && backup->second == answer.shard().epoch()) {
    shard_.log().on_applied(server, answer.records_applied());
  }
}

std::optional<wire::ToWorker> Replica::next_answer() {
  const std::uint64_t applied = shard_.log().taken();
  if (role_ != Role::kBackup || applied == answered_) return std::nullopt;
  wire::ToWorker answer;
  *answer.mutable_shard() = stamp();
  answer.set_records_applied(applied - std::exchange(answered_, applied));
  return answer;
}

std::optional<wire::ToScheduler> Replica::next_news() {
  std::optional<wire::ToScheduler> news;
  if (role_ == Role::kBackup && !filled_ && shard_.fill_has_ended()) {
    filled_ = true;
    *news.emplace().mutable_filled() = stamp();
  } else if (role_ == Role::kDraining && shard_.log().empty()) {
    role_ = Role::kHandedOver;
    *news.emplace().mutable_handed_over() = stamp();
  }
  return news;
}

void Replica::take_account(wire::ServerAccount& rise) {
  const wire::ServerAccount before = accounted_;
  shard_.account(accounted_);
  rise.set_pushes(accounted_.pushes() - before.pushes());
  rise.set_staleness_sum(accounted_.staleness_sum() - before.staleness_sum());
  rise.set_staleness_count(accounted_.staleness_count() - before.staleness_count());
  rise.set_staleness_most(accounted_.staleness_most());
  rise.set_row_bytes_received(accounted_.row_bytes_received() - before.row_bytes_received());
  rise.set_row_bytes_sent(accounted_.row_bytes_sent() - before.row_bytes_sent());
  rise.set_fetches_ahead(accounted_.fetches_ahead());
  if (is_primary()) *rise.mutable_tables() = accounted_.tables();
}

}  // namespace paceline
