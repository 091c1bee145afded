#include "server/daemon/backup_links.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/protocol/shard_map.h"

namespace paceline {

BackupLinks::BackupLinks(const wire::ToMember& welcome, std::string secret, ShardSet& shards,
                         LinkContext& context)
    : job_(welcome.stamp().job()),
      secret_(std::move(secret)),
      encrypted_(welcome.welcome().encrypted()),
      timeout_(welcome.welcome().timeout_seconds()),
      peers_(welcome.welcome().workers()),
      shards_(&shards),
      context_(&context) {
  follow_map();
}

void BackupLinks::follow_map() {
  const wire::ShardMap& map = shards_->map();
  std::erase_if(links_, [&](const auto& each) {
    const bool gone = !lists(map, each.second.server);
    if (gone) context_->channel->hang_up(each.first);
    return gone;
  });
  for (const std::uint32_t rank : shards_->backup_servers()) {
    const PeerId peer = std::to_string(rank);
    if (links_.contains(peer)) continue;
    const auto& server = *std::ranges::find(map.servers(), rank, &wire::ShardMap::Server::rank);
    // A log takes as many bytes as the replies to one worker.
    const LaneRange lanes{.count = context_->lanes.connections_to_each(static_cast<int>(peers_))};
    context_->channel->dial(
        {server.address().host(), static_cast<std::uint16_t>(server.address().port())}, peer,
        Protection::of_server(secret_, job_, rank, encrypted_), lanes);
    links_.emplace(peer, Link{server, StripedLink(*context_, peer), awake_});
  }
}

bool BackupLinks::receive(const Delivery& delivery) {
  const auto link = links_.find(delivery.peer);
  if (link == links_.end()) return false;
  const std::uint32_t rank = link->second.server.rank();
  wire::ToWorker answer;
  if (!answer.ParseFromString(delivery.header)) fail("server {} sent a malformed message", rank);
  link->second.last_answer = awake_;
  shards_->receive(rank, answer);
  return true;
}

bool BackupLinks::on_event(const StripeEvent& event) {
  const auto link = links_.find(event.peer);
  if (link == links_.end()) return false;
  if (event.kind == LinkEvent::Kind::kUp) {
    link->second.flow.connected(event.stripe);
    if (event.resumed) reconnections_.warn(describe_reconnection("server " + event.peer));
  } else {
    report(link->second, "lost the connection to", false);
  }
  return true;
}

void BackupLinks::report(Link& link, const char* what, bool silent) {
  if (std::exchange(link.broken, true)) return;
  broken_.push_back(
      unreachable(link.server, fmt::format("{} server {}", what, link.server.rank()), silent));
}

void BackupLinks::note_primary(const wire::ShardStamp& pairing, const PeerId& peer) {
  Primary& primary = primaries_[pairing.number()];
  if (pairing.epoch() >= primary.epoch) primary = {pairing.epoch(), peer};
}

void BackupLinks::send() {
  for (const wire::ToWorker& answer : shards_->take_answers()) {
    context_->channel->send(primaries_.at(answer.shard().number()).peer,
                            answer.SerializeAsString());
  }
  awake_ = clock_.advance(Clock::now());
  for (auto& [peer, link] : links_) {
    const std::uint32_t rank = link.server.rank();
    if (!shards_->awaits(rank)) link.last_answer = awake_;
    if (awake_ - link.last_answer > silence_limit(timeout_)) report(link, "cannot reach", true);
    link.flow.fill(peers_, [&](std::uint64_t words) { return shards_->next_records(rank, words); });
  }
  context_->channel->flush();
}

std::vector<wire::Unreachable> BackupLinks::take_broken() { return std::exchange(broken_, {}); }

Seconds BackupLinks::next_check() const {
  const Time now = Clock::now();
  Seconds least = Seconds::max();
  for (const auto& [peer, link] : links_) least = std::min(least, link.flow.next_check(now));
  return least;
}

void BackupLinks::add_to(wire::Account& account) {
  const int first = account.links_size();
  for (auto& [peer, link] : links_) {
    link.flow.add_to(account, static_cast<int>(link.server.rank()));
  }
  for (int i = first; i < account.links_size(); ++i) account.mutable_links(i)->set_to_backup(true);
}

}  // namespace paceline
