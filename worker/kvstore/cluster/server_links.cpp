#include "worker/kvstore/cluster/server_links.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "common/link/encryption_account.h"
#include "common/net/memory_port.h"
#include "common/protocol/accounting.h"
#include "common/protocol/shard_map.h"

namespace paceline {
namespace {

// A server has gone, or fallen silent.
struct LinkFailure : Error {
  LinkFailure(const std::string& cause, int rank, bool is_silent)
      : Error(cause), server(rank), silent(is_silent) {}

  int server;
  bool silent;
};

bool is_on_this_host(const Endpoint& server) {
  try {
    return local_address_towards(server) == server.host;
  } catch (const Error&) {
    return false;  // dialling it will tell what is wrong
  }
}

}  // namespace

ServerLinks::ServerLinks(const wire::ToMember& welcome, const std::string& secret,
                         bool shares_memory, TransferListener& listener,
                         CollectiveCalls& collectives, SchedulerLink& scheduler)
    : listener_(&listener),
      collectives_(&collectives),
      scheduler_(&scheduler),
      job_(welcome.stamp().job()),
      secret_(secret),
      encrypted_(welcome.welcome().encrypted()),
      timeout_(welcome.welcome().timeout_seconds()),
      account_period_(account_period(static_cast<int>(welcome.welcome().workers()))),
      shares_memory_(shares_memory),
      client_(welcome),
      routes_(welcome.welcome()),
      context_{
          &peers_, calls_.wakeup(),
          worker_lanes({available_cores(), static_cast<int>(welcome.welcome().local_workers())})},
      channel_(context_.lanes.count),
      stripes_(context_.lanes.connections_to_each(
          welcome.welcome().servers_size() -
          (shares_memory ? static_cast<int>(welcome.welcome().local_servers()) : 0))) {
  client_.work().share_among(channel_.team());
  for (const wire::ShardMap::Server& server : routes_.map().servers()) dial(server);
  assign_shards();
  collectives.connect(routes_.shards(), routes_.has_backups(), calls_.wakeup());
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void ServerLinks::start(std::vector<Transfer> transfers) {
  post([transfers = std::move(transfers)](Client& client) {
    for (const Transfer& transfer : transfers) client.start(transfer);
  });
}

void ServerLinks::follow(const wire::ShardMap& map) {
  post([this, map](Client& /*client*/) { adopt(map); });
}

void ServerLinks::set_reach(const wire::ShardMap::Server& server, std::uint32_t segments,
                            pid_t process) {
  post([=, this](Client& client) {
    if (!lists(routes_.map(), server)) return;
    Server& known = servers_.at(static_cast<int>(server.rank()));
    known.reach = segments;
    known.process = process;
    for (const int shard : known.shards) client.set_reach(shard, segments);
  });
}

// A server that shares memory gets only headers.
LaneRange ServerLinks::assign_lanes(const Endpoint& server) {
  if (shares_memory_ && is_on_this_host(server)) return {};
  return {std::exchange(next_lane_, (next_lane_ + stripes_) % context_.lanes.count), stripes_};
}

void ServerLinks::dial(const wire::ShardMap::Server& listed) {
  const wire::ServerAddress& address = listed.address();
  const Endpoint endpoint{address.host(), static_cast<std::uint16_t>(address.port())};
  const PeerId peer = std::to_string(listed.rank());
  servers_.emplace(listed.rank(),
                   Server{listed,
                          fmt::format("server {} ({}) at {}", listed.rank(), address.host_name(),
                                      endpoint.text()),
                          StripedLink(context_, peer), withhold_connections(endpoint), awake_});
  peers_.dial(endpoint, peer, Protection::of_server(secret_, job_, listed.rank(), encrypted_),
              assign_lanes(endpoint));
}

void ServerLinks::adopt(const wire::ShardMap& map) {
  const ShardRoutes::Changes changes = routes_.follow(map);
  for (const int rank : changes.to_fence) fence(servers_.at(rank));
  for (const int rank : changes.gone) {
    peers_.hang_up(std::to_string(rank));
    servers_.erase(rank);
  }
  for (const wire::ShardMap::Server& server : changes.come) dial(server);
  assign_shards();
  for (const int shard : changes.new_epochs) {
    client_.begin_epoch(shard, routes_.epoch(shard));
    collectives_->begin_epoch(shard);
  }
}

void ServerLinks::fence(const Server& server) {
  AwakeClock clock;
  const auto keep_waiting = [&] { return clock.advance(Clock::now()) < timeout_; };
  if (server.reach > 0 &&
      !end_receiver(server.listed.address().memory_port(), server.process, keep_waiting)) {
    fail("{} was given up, but cannot be ended, and could still write to this worker's memory.",
         server.name);
  }
}

void ServerLinks::assign_shards() {
  for (auto& [rank, server] : servers_) server.shards.clear();
  for (int shard = 0; shard < routes_.shards(); ++shard) {
    Server& server = servers_.at(routes_.server_of(shard));
    server.shards.push_back(shard);
    client_.set_reach(shard, server.reach);
  }
}

void ServerLinks::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { calls_.wakeup()->signal(); });
  AwakeClock clock;
  try {
    while (!stop.stop_requested()) {
      peers_.wait(longest_sleep(), {calls_.wakeup()->fd()});
      awake_ = clock.advance(Clock::now());
      for (const auto& call : calls_.take()) call(client_);
      send();
      receive();
      watch();
      send_account();
    }
  } catch (const std::exception& error) {
    Packet<wire::ToScheduler> packet;
    wire::Failure& failure = *packet.header.mutable_failure();
    failure.set_cause(error.what());
    if (const auto* link = dynamic_cast<const LinkFailure*>(&error)) {
      failure.set_server(link->server);
      failure.set_silent(link->silent);
    }
    scheduler_->send(std::move(packet));
  }
}

Seconds ServerLinks::longest_sleep() const {
  const Time now = Clock::now();
  Seconds least = heartbeat_period(timeout_) / 2;
  for (const auto& [rank, server] : servers_) least = std::min(least, server.flow.next_check(now));
  return least;
}

std::optional<Packet<wire::ToServer>> ServerLinks::next_request(Server& server,
                                                                std::uint64_t words) {
  for (std::size_t count = server.shards.size(); count > 0; --count) {
    const int shard = server.shards[server.turn++ % server.shards.size()];
    auto request = collectives_->next_request(shard);
    if (request) {
      client_.stamp(shard, request->header);
    } else {
      request = client_.next_request(shard, words);
    }
    if (request) return request;
  }
  return std::nullopt;
}

void ServerLinks::send() {
  for (auto& entry : servers_) {
    Server& server = entry.second;
    server.flow.fill(servers_.size(), [&](std::uint64_t words) {
      if (client_.work().has_enough()) flush();
      return next_request(server, words);
    });
  }
  flush();
}

void ServerLinks::flush() {
  client_.work().finish();
  peers_.flush();
}

void ServerLinks::receive() {
  std::vector<SliceId> finished;
  const auto hand_on = [&] {
    client_.work().finish();
    if (!finished.empty()) listener_->on_finished(std::exchange(finished, {}));
  };
  // A flood of replies must not hold up urgent pushes.
  constexpr int kMostAtOnce = 16;
  for (int count = 0; count < kMostAtOnce; ++count) {
    auto delivery = peers_.receive();
    if (!delivery) break;
    take(std::move(*delivery), finished);
    if (client_.work().has_enough()) hand_on();
  }
  hand_on();
}

void ServerLinks::take(Delivery delivery, std::vector<SliceId>& finished) {
  const int rank = std::stoi(delivery.peer);
  Server& server = servers_.at(rank);
  server.last_message = awake_;
  server.probed = false;
  if (delivery.header.empty()) return;
  Packet<wire::ToWorker> packet{.payloads = std::move(delivery.payloads)};
  if (!packet.header.ParseFromString(delivery.header)) {
    fail("server {} sent a malformed message", rank);
  }
  context_.uplink.hear_of(packet.header.link_rate());
  const int shard = routes_.shard_of(rank, packet.header);
  if (shard < 0) return;
  std::ranges::copy(client_.receive(shard, packet), std::back_inserter(finished));
  if (packet.header.has_collective()) collectives_->receive(shard, packet);
  // Such an answer makes room for the next request.
  if (packet.header.has_collective() || packet.header.has_tables()) calls_.wakeup()->signal();
}

void ServerLinks::watch() {
  for (const StripeEvent& event : peers_.take_events()) {
    Server& server = servers_.at(std::stoi(event.peer));
    if (event.kind == LinkEvent::Kind::kDown) {
      report_broken(server, "lost the connection to " + server.name, false);
      continue;
    }
    if (event.kind == LinkEvent::Kind::kRefused) {
      // The port of a server that was lost may be another's by now.
      if (!routes_.has_backups()) fail("{} refused the connection", server.name);
      report_broken(server, server.name + " refused the connection", true);
      continue;
    }
    server.flow.connected(event.stripe);
    // Connections that are made again and again, and carry nothing, must not hide the silence.
    if (!std::exchange(server.connected, true)) server.last_message = awake_;
    if (event.resumed) reconnections_.warn(describe_reconnection(server.name));
  }
  const bool waiting = !client_.idle() || !collectives_->idle();
  for (auto& [rank, server] : servers_) check_silence(server, waiting);
}

void ServerLinks::report_broken(Server& server, const std::string& cause, bool silent) {
  if (!routes_.has_backups())
    throw LinkFailure(cause, static_cast<int>(server.listed.rank()), silent);
  if (std::exchange(server.broken, true)) return;
  Packet<wire::ToScheduler> packet;
  *packet.header.mutable_unreachable() = unreachable(server.listed, cause, silent);
  scheduler_->send(std::move(packet));
}

void ServerLinks::check_silence(Server& server, bool waiting) {
  if (server.broken) return;
  if (server.connected && !waiting) server.last_message = awake_;
  const Seconds silence = awake_ - server.last_message;
  if (silence <= silence_limit(timeout_)) {
    if (server.connected && silence > heartbeat_period(timeout_) &&
        !std::exchange(server.probed, true)) {
      peers_.send(std::to_string(server.listed.rank()), "");
    }
  } else if (server.connected) {
    report_broken(server,
                  fmt::format("{} has been silent for {:g} s: it is frozen, or cannot be reached.",
                              server.name, timeout_.count()),
                  true);
  } else {
    report_broken(server,
                  fmt::format("cannot reach {} within {:g} s.\n  Open that port, or choose another "
                              "network with --interface.",
                              server.name, timeout_.count()),
                  true);
  }
}

void ServerLinks::send_account() {
  const Time now = Clock::now();
  if (now - accounted_ < account_period_) return;
  Packet<wire::ToScheduler> packet;
  wire::Account& account = *packet.header.mutable_account();
  account.set_seconds((now - std::exchange(accounted_, now)).count());
  for (auto& [rank, server] : servers_) server.flow.add_to(account, rank);
  account_for_encryption(account);
  if (!account.links().empty()) scheduler_->send(std::move(packet));
}

}  // namespace paceline
