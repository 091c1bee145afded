#include "server/shard_set.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {

ShardSet::ShardSet(const wire::ToMember& welcome, std::uint64_t memory_limit, int threads)
    : welcome_(welcome),
      rank_(welcome.welcome().rank()),
      has_backups_(welcome.welcome().has_shard_map()),
      memory_limit_(has_backups_ ? memory_limit / 2 : memory_limit),
      threads_(threads),
      workers_(welcome.welcome().workers(), welcome.stamp().generation()),
      generation_(welcome.stamp().generation()),
      acknowledged_(generation_) {
  if (welcome.welcome().has_membership()) {
    const wire::Membership& membership = welcome.welcome().membership();
    workers_.adopt(membership);
    for (const wire::Membership::Worker& worker : membership.workers()) {
      acknowledged_ = generation_ = std::max<std::uint64_t>(generation_, worker.since());
    }
  }
  for (const wire::ShardMap::Server& server : welcome.welcome().shard_map().servers()) {
    if (server.rank() == rank_) since_ = server.since();
  }
  if (has_backups_) {
    adopt(welcome.welcome().shard_map());
  } else {
    add(rank_);
  }
}

Replica& ShardSet::add(std::uint32_t number) {
  welcome_.mutable_welcome()->set_rank(number);
  held_.erase(number);  // first, so that its memory is free
  Replica& replica =
      *(held_[number].replica = std::make_unique<Replica>(welcome_, memory_limit_, threads_));
  replica.shard().adopt_workers(workers_, generation_);
  return replica;
}

void ShardSet::place(std::uint32_t number, const wire::ShardMap::Placement& placement) {
  const auto held = held_.find(number);
  Replica* replica = held == held_.end() ? nullptr : held->second.replica.get();
  if (placement.primary() == rank_) {
    invariant(replica != nullptr || placement.epoch() == 0, "a primary has its shard");
    return (replica != nullptr ? *replica : add(number)).lead(placement);
  }
  const auto pairing =
      std::ranges::find(placement.backups(), rank_, &wire::ShardMap::Backup::server);
  if (pairing == placement.backups().end()) {
    held_.erase(number);
    return;
  }
  const bool is_new =
      replica == nullptr || (!pairing->filled() && pairing->epoch() != replica->stamp().epoch());
  (is_new ? add(number) : *replica).follow(*pairing);
}

void ShardSet::adopt(const wire::ShardMap& map) {
  map_ = map;
  for (int number = 0; number < map_.shards_size(); ++number) place(number, map_.shards(number));
  limit_snapshot(snapshot_limit_);
  for (Packet<wire::ToServer>& packet : std::exchange(early_, {})) {
    try {
      receive(std::move(packet));
    } catch (const StrayMessage&) {
      continue;  // its sender has been dropped since
    }
  }
}

std::vector<std::uint32_t> ShardSet::backup_servers() const {
  std::set<std::uint32_t> servers;
  for (const wire::ShardMap::Placement& placement : map_.shards()) {
    if (placement.primary() != rank_) continue;
    for (const wire::ShardMap::Backup& backup : placement.backups())
      servers.insert(backup.server());
  }
  return {servers.begin(), servers.end()};
}

Replica* ShardSet::find(const wire::ShardStamp& stamp, bool has_stamp) {
  const auto held = held_.find(has_stamp ? stamp.number() : rank_);
  return held == held_.end() ? nullptr : held->second.replica.get();
}

void ShardSet::attach(const wire::Attachment& attachment, std::span<std::byte> memory,
                      const std::shared_ptr<const void>& owner) {
  if (attachment.job() != welcome_.stamp().job()) {
    fail<StrayMessage>("the memory belongs to another job");
  }
  workers_.attach(attachment, memory, owner);
  for (auto& [number, held] : held_) held.replica->shard().attach(attachment, memory, owner);
}

void ShardSet::receive(Packet<wire::ToServer> packet) {
  const wire::ToServer& header = packet.header;
  if (header.stamp().job() != welcome_.stamp().job() || header.stamp().generation() > generation_) {
    fail<StrayMessage>("it belongs to another job");
  }
  // Its sender took us for the server that had our rank and port before, and will dial again.
  if (header.shard().epoch() < since_) fail<StrayMessage>("it is for a server that has gone");
  if (header.log().empty())
    ++workers_.of_sender(header.worker(), header.stamp().generation()).received;
  if (has_backups_ && header.shard().epoch() > map_.version()) {
    early_.push_back(std::move(packet));
  } else if (Replica* replica = find(header.shard(), header.has_shard())) {
    replica->receive(std::move(packet));
  }
}

void ShardSet::receive(std::uint32_t server, const wire::ToWorker& answer) {
  if (Replica* replica = find(answer.shard(), true)) replica->on_applied(server, answer);
}

void ShardSet::set_membership(const wire::ToMember& order) {
  generation_ = order.stamp().generation();
  workers_.adopt(order.membership());
  for (auto& [number, held] : held_) {
    held.replica->shard().set_membership(order.membership(), generation_);
    // A dropped worker's pushes that are in the log must land before the regroup.
    held.settled_at = held.replica->shard().log().seal();
  }
}

void ShardSet::on_order(const wire::ToMember& order, std::span<const Payload> frames) {
  if (order.has_shard_map() && has_backups_) return adopt(order.shard_map());
  if (order.has_membership()) return set_membership(order);
  if (order.has_worker_left()) workers_.mark_left(order.worker_left().rank());
  for (auto& [number, held] : held_) {
    if (order.has_to_shard() && order.to_shard().number() != number) continue;
    if (order.has_worker_left() || held.replica->is_primary()) {
      pass_order(*held.replica, order, frames);
    }
  }
}

void ShardSet::pass_order(Replica& replica, const wire::ToMember& order,
                          std::span<const Payload> frames) {
  // The scheduler sends these again in the next epoch.
  if (holds_values(order.checkpoint()) && !replica.serves()) return;
  for (auto& packet : replica.shard().on_order(order, frames)) report(replica, std::move(packet));
}

void ShardSet::report(const Replica& replica, Packet<wire::ToScheduler> packet) {
  *packet.header.mutable_from_shard() = replica.stamp();
  reports_.push_back(std::move(packet));
}

bool ShardSet::work(std::uint64_t elements) {
  bool busy = false;
  // Backups first: another server's replies wait for them.
  for (const bool primaries : {false, true}) {
    for (auto& [number, held] : held_) {
      if (held.replica->is_primary() == primaries) busy = held.replica->work(elements) || busy;
    }
  }
  return busy;
}

template <typename Ask>
auto ShardSet::next_of_any(std::uint32_t& last, Ask ask) {
  decltype(ask(std::declval<Replica&>())) packet;
  for (std::size_t count = held_.size(); count > 0 && !packet; --count) {
    auto next = held_.upper_bound(last);
    if (next == held_.end()) next = held_.begin();
    last = next->first;
    if (next->second.replica->is_primary()) packet = ask(*next->second.replica);
  }
  return packet;
}

std::optional<Packet<wire::ToServer>> ShardSet::next_records(std::uint32_t server,
                                                             std::uint64_t most_words) {
  auto packet = next_of_any(last_logged_[server], [&](Replica& replica) {
    return replica.next_records(server, most_words);
  });
  if (packet) packet->header.mutable_stamp()->set_job(welcome_.stamp().job());
  return packet;
}

std::vector<wire::ToWorker> ShardSet::take_answers() {
  std::vector<wire::ToWorker> answers;
  for (auto& [number, held] : held_) {
    if (auto answer = held.replica->next_answer()) answers.push_back(std::move(*answer));
  }
  return answers;
}

std::optional<Packet<wire::ToWorker>> ShardSet::next_reply(int rank, std::uint64_t most_words) {
  return next_of_any(last_replied_[rank], [&](Replica& replica) {
    auto reply = replica.shard().next_reply(rank, most_words);
    if (reply && has_backups_) *reply->header.mutable_shard() = replica.stamp();
    return reply;
  });
}

std::optional<Packet<wire::ToScheduler>> ShardSet::next_checkpoint_part() {
  return next_of_any(last_saved_, [](Replica& replica) {
    auto part = replica.shard().next_checkpoint_part();
    if (part) *part->header.mutable_from_shard() = replica.stamp();
    return part;
  });
}

std::vector<Packet<wire::ToScheduler>> ShardSet::take_reports() {
  bool settled = true;
  for (auto& [number, held] : held_) {
    Shard& shard = held.replica->shard();
    for (auto& packet : shard.take_reports()) report(*held.replica, std::move(packet));
    if (auto news = held.replica->next_news()) reports_.push_back({std::move(*news), {}});
    settled = settled && shard.log().taken() >= held.settled_at;
  }
  if (settled && std::exchange(acknowledged_, generation_) != generation_) {
    reports_.emplace_back().header.mutable_membership_ack()->set_generation(generation_);
  }
  return std::exchange(reports_, {});
}

bool ShardSet::awaits(std::uint32_t server) {
  return std::ranges::any_of(held_,
                             [&](auto& each) { return each.second.replica->awaits(server); });
}

bool ShardSet::has_received_from(int rank) {
  const WorkerState* worker = workers_.find(rank);
  return worker != nullptr && worker->received > 0;
}

void ShardSet::limit_snapshot(std::uint64_t bytes) {
  snapshot_limit_ = bytes;
  const std::uint64_t primaries = std::ranges::count_if(
      held_, [](const auto& each) { return each.second.replica->is_primary(); });
  for (auto& [number, held] : held_) {
    held.replica->shard().limit_snapshot(bytes / std::max<std::uint64_t>(primaries, 1));
  }
}

bool ShardSet::waits_for_snapshot() {
  return std::ranges::any_of(
      held_, [](auto& each) { return each.second.replica->shard().waits_for_snapshot(); });
}

void ShardSet::account(wire::ServerAccount& account) {
  double pushes = 0;  // each shard has its share of the same ones
  for (auto& [number, held] : held_) {
    wire::ServerAccount rise;
    held.replica->take_account(rise);
    pushes = std::max(pushes, rise.pushes());
    account_.set_staleness_sum(account_.staleness_sum() + rise.staleness_sum());
    account_.set_staleness_count(account_.staleness_count() + rise.staleness_count());
    account_.set_staleness_most(std::max(account_.staleness_most(), rise.staleness_most()));
    account_.set_row_bytes_received(account_.row_bytes_received() + rise.row_bytes_received());
    account_.set_row_bytes_sent(account_.row_bytes_sent() + rise.row_bytes_sent());
    account_.set_fetches_ahead(account_.fetches_ahead() || rise.fetches_ahead());
    account.mutable_tables()->MergeFrom(rise.tables());
  }
  account_.set_pushes(account_.pushes() + pushes);
  account.MergeFrom(account_);
}

std::vector<TableSize> ShardSet::table_sizes() {
  std::vector<TableSize> sizes;
  for (auto& [number, held] : held_) {
    for (TableSize& size : held.replica->shard().table_sizes()) {
      size.backup = !held.replica->is_primary();
      sizes.push_back(std::move(size));
    }
  }
  return sizes;
}

std::size_t ShardSet::pending() {
  std::size_t requests = 0;
  for (auto& [number, held] : held_) requests += held.replica->shard().pending();
  return requests;
}

}  // namespace paceline
