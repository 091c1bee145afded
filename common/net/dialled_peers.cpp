#include "common/net/dialled_peers.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/net/handshake.h"
#include "common/net/tcp_state.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

constexpr Seconds kLongestRedialPause{0.25};
// After this, a connection that is not made is in doubt, and one that is made has held.
constexpr Seconds kTimeToConnect{0.4};
// A reset or a changed byte can spoil one handshake. A wrong secret spoils all.
constexpr int kMostFailedHandshakes = 3;

SessionId random_session_id() {
  SessionId id{};
  random_bytes(id.size()).copy(id.data(), id.size());
  return id;
}

}  // namespace

DialledPeers::DialledPeers(zmq::context_t& context, ChannelInbox& inbox)
    : inbox_(&inbox), router_(context, "dialled") {
  // ZeroMQ must not connect again by itself, since it would go on in mid-stream with a spent
  // ticket. Its own way to say so, -1, forgets the address at a moment of its choosing.
  constexpr int kNever = 1'000'000'000;
  router_.socket().set(zmq::sockopt::reconnect_ivl, kNever);
  // Callers have deadlines of their own, which allow for a suspended job.
  router_.socket().set(zmq::sockopt::handshake_ivl, 0);
  // So that a cut shows here also when it is the other end that has something to send.
  constexpr int kMostKeepalives = 127;
  router_.socket().set(zmq::sockopt::tcp_keepalive, 1);
  router_.socket().set(zmq::sockopt::tcp_keepalive_idle, 1);
  router_.socket().set(zmq::sockopt::tcp_keepalive_intvl, 1);
  router_.socket().set(zmq::sockopt::tcp_keepalive_cnt, kMostKeepalives);
}

void DialledPeers::dial(const Endpoint& endpoint, const PeerId& name, const Protection& protection,
                        int lane, Seconds now) {
  const auto [entry, fresh] = peers_.emplace(
      name, Peer{name, resolve(endpoint), protection, {router_, random_session_id()}, lane});
  invariant(fresh, "a peer is dialled twice");
  now_ = now;
  connect(entry->second, now);
  begin_attempts();
}

void DialledPeers::hang_up(const PeerId& name) {
  if (const auto found = peers_.find(name); found != peers_.end()) {
    abandon_attempt(found->second);
    peers_.erase(found);
  }
  close_abandoned();
}

RoutedSession* DialledPeers::session(const PeerId& name) {
  const auto found = peers_.find(name);
  return found == peers_.end() ? nullptr : &found->second.session;
}

int DialledPeers::descriptor(const PeerId& name) const {
  const auto found = peers_.find(name);
  return found == peers_.end() ? -1 : found->second.descriptor;
}

void DialledPeers::connect(Peer& peer, Seconds now) {
  abandon_attempt(peer);
  peer.probe.reset();
  peer.began = now;
  due_.insert(peer.name);
}

// A connection that breaks ZeroMQ's own framing ends by itself, and leaves a stale pointer under
// its address. `disconnect` would then end whichever later one has got that memory, and tell
// nobody. So every connection that has closed is disconnected before the next is made.
void DialledPeers::begin_attempts() {
  while (!due_.empty()) {
    do {
      close_abandoned();
    } while (read_events());
    const auto peer = peers_.find(due_.extract(due_.begin()).value());
    if (peer != peers_.end() && peer->second.address.empty()) begin_attempt(peer->second);
  }
}

void DialledPeers::begin_attempt(Peer& peer) {
  peer.address = unused_address(peer.endpoint);
  peer.route = std::to_string(++attempts_made_);
  attempts_[peer.address] = routes_[peer.route] = &peer;
  offer_proof(router_.socket(), peer.protection);
  router_.socket().set(zmq::sockopt::ipv6, peer.endpoint.host.find(':') != std::string::npos);
  router_.socket().set(zmq::sockopt::affinity, std::uint64_t{1} << peer.lane);
  router_.connect(peer.address, peer.route);
  if (!peer.protection.encrypted) greet(peer, {});
}

void DialledPeers::greet(Peer& peer, Framing framing) {
  peer.greeted = true;
  peer.session.dial(peer.route, std::move(framing), liveness_port_towards(peer.endpoint));
}

void DialledPeers::on_answer(Peer& peer, const IncomingMessage& answer) {
  const std::optional<KeyOffer> offer = std::exchange(peer.offer, std::nullopt);
  const auto keys = offer ? offer->settle(answer.bare()) : std::nullopt;
  if (keys) return greet(peer, Framing(*keys));
  on_refusal(peer);
}

// ZeroMQ's events and `disconnect` know a connection only by its address as we spelled it. Zeros
// before the port tell an attempt from the last few, whose events may still come, and from other
// peers' at that port.
std::string DialledPeers::unused_address(const Endpoint& endpoint) {
  constexpr std::size_t kSpellings = 16;
  std::string address = "tcp://" + endpoint.text();
  const std::size_t zeros = 1 + spellings_[address]++ % kSpellings;
  const std::size_t port = address.rfind(':') + 1;
  address.insert(port, zeros, '0');
  while (attempts_.contains(address) || abandoned_.contains(address)) {
    address.insert(port, kSpellings, '0');
  }
  return address;
}

std::uint16_t DialledPeers::liveness_port_towards(const Endpoint& endpoint) {
  try {
    const std::string address = local_address_towards(endpoint);
    return liveness_ports_.try_emplace(address, address).first->second.number();
  } catch (const Error&) {
    return 0;  // as behind a firewall
  }
}

bool DialledPeers::read_several(ThreadTeam& team) {
  const std::size_t count = router_.read_ahead(team, [this](IncomingMessage& incoming) {
    const auto route = routes_.find(incoming.route());
    if (route != routes_.end() && route->second->greeted) route->second->session.number(incoming);
  });
  while (router_.has_read_ahead()) read();
  return count > 0;
}

bool DialledPeers::read() {
  std::optional<IncomingMessage> incoming = router_.read();
  if (!incoming) return false;
  const auto route = routes_.find(incoming->route());
  if (route == routes_.end()) return true;
  Peer& peer = *route->second;
  peer.probe.reset();
  if (!peer.greeted) {
    on_answer(peer, *incoming);
    return true;
  }
  const bool established = peer.session.established();
  const Receipt receipt = peer.session.receive(*incoming, peer.name, *inbox_);
  if (receipt == Receipt::kEnded) {
    end(peer, established ? LinkEvent::Kind::kDown : LinkEvent::Kind::kRefused);
  } else if (receipt == Receipt::kDamaged) {
    damage_log_.warn(describe_damage(peer.endpoint.host));
    try_again(peer, now_);
  } else if (receipt == Receipt::kMessage) {
    peer.setbacks = 0;
  } else if (receipt == Receipt::kConnected) {
    peer.met = peer.accepted = true;
    peer.failed_handshakes = peer.stalled_handshakes = 0;
    if (peer.descriptor < 0) peer.descriptor = incoming->descriptor();
    inbox_->events.push_back({LinkEvent::Kind::kUp, peer.name, established});
  }
  return true;
}

Seconds DialledPeers::add_to(PollItems& items) {
  router_.add_to(items);
  Seconds due = due_.empty() ? Seconds::max() : now_;
  for (const auto& [name, peer] : peers_) {
    if (peer.probe) due = std::min(due, peer.probe->add_to(items));
  }
  return due;
}

void DialledPeers::advance(Seconds now, bool has_events) {
  now_ = now;
  if (has_events) read_events();
  follow_probes(now);
  close_abandoned();
  begin_attempts();
}

bool DialledPeers::read_events() {
  bool any = false;
  for (; const std::optional<Router::Event> event = router_.next_event(); any = true) {
    on_event(*event, now_);
  }
  return any;
}

void DialledPeers::on_event(const Router::Event& event, Seconds now) {
  // Whatever a connection carried was queued before the news of its end.
  while (event.kind == ZMQ_EVENT_DISCONNECTED && read()) continue;
  if (const auto old = abandoned_.find(event.address); old != abandoned_.end()) {
    if (event.kind == ZMQ_EVENT_CONNECTED) old->second.descriptor = event.descriptor;
    if (event.kind == ZMQ_EVENT_DISCONNECTED) old->second.descriptor = -1;
  }
  const auto attempt = attempts_.find(event.address);
  if (attempt == attempts_.end()) return;
  Peer& peer = *attempt->second;
  if (event.kind == ZMQ_EVENT_CONNECTED) {
    peer.probe.reset();
    peer.descriptor = event.descriptor;
    keep_queues_short(event.descriptor);
    if (!peer.greeted) {
      peer.offer.emplace(peer.protection,
                         ConnectionEnd{name_of_local_connection(event.descriptor)});
      router_.write(peer.route, OutgoingMessage::bare(peer.offer->message()));
    }
  } else if (event.kind == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
    peer.met = true;
  } else if ((event.kind & kHandshakeFailures) != 0) {
    on_failed_handshake(peer, event.kind);
  } else {
    peer.descriptor = -1;
    try_again(peer, now);
  }
}

void DialledPeers::on_failed_handshake(Peer& peer, int kind) {
  // A listener may just hang up on a stranger, which is also what a reset looks like. It cannot be
  // one that has let us in before.
  if (kind != ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL || !peer.met) on_refusal(peer);
}

void DialledPeers::on_refusal(Peer& peer) {
  if (++peer.failed_handshakes < kMostFailedHandshakes) return try_again(peer, now_);
  end(peer, peer.session.established() ? LinkEvent::Kind::kDown : LinkEvent::Kind::kRefused);
}

// As it does when bytes are cut out of it. A frozen listener sends nothing at all, and is awaited.
bool DialledPeers::handshake_has_stalled(const Peer& peer, Seconds now) const {
  constexpr Seconds kFirstPatience{4};
  constexpr int kMostDoublings = 6;
  // ZeroMQ would keep all of a message that never ends, from one who has yet to prove anything.
  constexpr std::uint64_t kMostBytesBeforeAnswer = 64 << 10;
  if (!peer.protection.encrypted || peer.accepted) return false;
  const std::uint64_t bytes = read_tcp_state(peer.descriptor).bytes_received;
  if (!peer.greeted && bytes > kMostBytesBeforeAnswer) return true;
  const int factor = 1 << std::min(peer.stalled_handshakes, kMostDoublings);
  return bytes > 0 && now - peer.began > factor * kFirstPatience;
}

void DialledPeers::try_again(Peer& peer, Seconds now) {
  if (peer.setbacks++ == 0) return connect(peer, now);
  abandon_attempt(peer);
  constexpr Seconds kPauseUnit{0.002};
  const Seconds pause = std::min(kPauseUnit * peer.setbacks * peer.setbacks, kLongestRedialPause);
  peer.probe.emplace(peer.endpoint, now + pause, kLongestRedialPause);
}

void DialledPeers::follow_probes(Seconds now) {
  std::vector<PeerId> gone;
  for (auto& [name, peer] : peers_) {
    const auto answer = peer.probe ? peer.probe->advance(now) : PortProbe::Answer::kNone;
    // Even if a stuck connection has just moved again, its other end may back off for much longer.
    if (answer == PortProbe::Answer::kOpen) connect(peer, now);
    if (answer == PortProbe::Answer::kRefused && peer.met) gone.push_back(name);
  }
  while (!gone.empty() && read()) continue;
  for (const PeerId& name : gone) {
    if (peers_.contains(name)) end(peers_.at(name), LinkEvent::Kind::kDown);
  }
}

void DialledPeers::tick(Seconds now) {
  for (auto& [address, port] : liveness_ports_) port.turn_away_callers();
  for (auto& [name, peer] : peers_) {
    peer.session.tick(peer.descriptor);
    if (peer.probe) continue;
    if (handshake_has_stalled(peer, now)) {
      ++peer.stalled_handshakes;
      try_again(peer, now);
      continue;
    }
    const bool connected = peer.descriptor >= 0;
    const bool old = now - peer.began >= kTimeToConnect;
    if (connected ? read_tcp_state(peer.descriptor).stuck : old) {
      peer.probe.emplace(peer.endpoint, now, kLongestRedialPause);
    } else if (old) {
      peer.setbacks = 0;
    }
  }
}

void DialledPeers::abandon_attempt(Peer& peer) {
  if (peer.address.empty()) return;
  peer.session.disconnect();
  peer.offer.reset();
  peer.greeted = peer.accepted = false;
  routes_.erase(peer.route);
  attempts_.erase(peer.address);
  abandoned_[std::exchange(peer.address, {})] = {std::exchange(peer.descriptor, -1)};
}

void DialledPeers::end(Peer& peer, LinkEvent::Kind kind) {
  abandon_attempt(peer);
  inbox_->events.push_back({kind, peer.name});
  peers_.erase(inbox_->events.back().peer);
}

// ZeroMQ aborts the process if a connection breaks just after `disconnect`, with a message half
// written. So we break it first, and wait for the report of its end.
void DialledPeers::close_abandoned() {
  if (abandoned_.empty()) return;
  read_events();
  for (auto& [address, old] : abandoned_) {
    if (old.descriptor < 0 || std::exchange(old.cut_off, true)) continue;
    // The report comes before the descriptor is used again, so without one the copy is ours.
    const FileDescriptor copy(::fcntl(old.descriptor, F_DUPFD_CLOEXEC, 0));
    read_events();
    if (old.descriptor >= 0) ::shutdown(copy ? copy.get() : old.descriptor, SHUT_RDWR);
  }
  while (read()) continue;
  std::erase_if(abandoned_, [this](const auto& each) {
    if (each.second.descriptor < 0) router_.disconnect(each.first);
    return each.second.descriptor < 0;
  });
}

}  // namespace paceline
