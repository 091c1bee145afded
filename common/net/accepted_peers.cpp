#include "common/net/accepted_peers.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "common/net/striped_channel.h"
#include "common/net/tcp_state.h"

namespace paceline {
namespace {

constexpr Seconds kLongestWatchPause{1};
constexpr Seconds kLivenessTrial{4};
constexpr Seconds kLongestWaitForAnEvent{10};

std::size_t room_for_strangers() {
  rlimit files{RLIM_INFINITY, RLIM_INFINITY};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::min<std::size_t>(kMostStrangers, files.rlim_cur / 4);
}

}  // namespace

AcceptedPeers::AcceptedPeers(zmq::context_t& context, ChannelInbox& inbox, FileDescriptor listener,
                             const Protection& protection, std::size_t expected_peers)
    : inbox_(&inbox),
      protection_(protection),
      router_(context, "accepted"),
      port_(bound_port(listener.get())),
      most_idle_(expected_peers + room_for_strangers()),
      most_awaited_(expected_peers * kMostStripes + room_for_strangers()) {
  if (!protection.secret.empty()) zap_handler_.emplace(context, router_.socket(), protection);
  const Endpoint endpoint = bound_endpoint(listener);
  keep_queues_short(listener.get());
  router_.socket().set(zmq::sockopt::use_fd, listener.release());
  router_.socket().bind("tcp://" + endpoint.text());
}

void AcceptedPeers::hang_up(const PeerId& name) {
  const auto found = peers_.find(name);
  if (found == peers_.end()) return;
  Peer& peer = found->second;
  cut_off(peer.descriptor);
  watches_.erase(name);
  routes_.erase(peer.session.route());
  sessions_.erase(peer.session.id());
  peers_.erase(found);
}

RoutedSession* AcceptedPeers::session(const PeerId& name) {
  const auto found = peers_.find(name);
  return found == peers_.end() ? nullptr : &found->second.session;
}

int AcceptedPeers::descriptor(const PeerId& name) const {
  const auto found = peers_.find(name);
  return found == peers_.end() ? -1 : found->second.descriptor;
}

bool AcceptedPeers::read_several(ThreadTeam& team) {
  const std::size_t count = router_.read_ahead(team, [this](IncomingMessage& incoming) {
    const auto route = routes_.find(incoming.route());
    if (route != routes_.end()) route->second->session.number(incoming);
  });
  while (router_.has_read_ahead()) read();
  return count > 0 || read();
}

bool AcceptedPeers::read() {
  std::optional<IncomingMessage> incoming = router_.read();
  if (!incoming) {
    forget_closed_arrivals();
    return false;
  }
  const auto route = routes_.find(incoming->route());
  if (route == routes_.end()) {
    on_stranger(*incoming);
    return true;
  }
  Peer& peer = *route->second;
  const Receipt receipt = peer.session.receive(*incoming, peer.name, *inbox_);
  if (receipt == Receipt::kEnded) {
    end(peer.name);
  } else if (receipt == Receipt::kDamaged) {
    damage_log_.warn(describe_damage(peer.liveness.host));
    cut_off(peer.descriptor);
  }
  return true;
}

// The rest of what comes on an unknown route is from a connection that has been replaced.
void AcceptedPeers::on_stranger(IncomingMessage& incoming) {
  const auto arrival = arrivals_.find(incoming.route());
  if (protection_.encrypted && arrival == arrivals_.end()) {
    if (!incoming.looks_sealed()) on_offer(incoming);
    return;
  }
  Framing clear;
  Framing& framing = protection_.encrypted ? arrival->second.framing : clear;
  if (framing.damaged()) return;
  const std::optional<Unpacked> message = framing.read(incoming);
  if (!message || !message->envelope) return refuse(incoming.descriptor());
  if (message->envelope->greets()) on_greeting(*message->envelope, incoming, framing);
}

void AcceptedPeers::on_offer(const IncomingMessage& incoming) {
  const int descriptor = incoming.descriptor();
  catch_up_on(descriptor);
  const auto open = connections_.find(descriptor);
  if (open == connections_.end()) return;
  const auto answer =
      answer_offer(protection_, {name_of_local_connection(descriptor)}, incoming.bare());
  if (!answer) return refuse(descriptor);
  if (!router_.write(incoming.route(), OutgoingMessage::bare(answer->message))) return;
  arrivals_[incoming.route()] = {Framing(answer->keys), descriptor, open->second.number};
}

void AcceptedPeers::on_greeting(const Envelope& greeting, const IncomingMessage& incoming,
                                Framing& framing) {
  // Events name a descriptor, messages a route, and descriptors are used again. Catching up on
  // events first keeps the end of an earlier connection from being taken for this one's.
  catch_up_on(incoming.descriptor());
  const bool resumes = greeting.kind == Envelope::Kind::kResume;
  const bool known = sessions_.contains(greeting.session);
  if (!known && resumes) {
    OutgoingMessage answer = framing.pack({Envelope::Kind::kUnknown, greeting.connection});
    answer.seal_all();
    router_.write(incoming.route(), std::move(answer));
    return;
  }
  if (!known) {
    const PeerId name = '#' + std::to_string(++peers_made_);
    sessions_[greeting.session] =
        &peers_.emplace(name, Peer{name, {router_, greeting.session}}).first->second;
  }
  Peer& peer = *sessions_.at(greeting.session);
  const std::string old_route = peer.session.route();
  if (!peer.session.accept(greeting, incoming.route(), framing)) {
    if (!known) hang_up(PeerId(peer.name));
    return;
  }
  arrivals_.erase(incoming.route());
  routes_.erase(old_route);
  routes_[incoming.route()] = &peer;
  attach(peer, incoming.descriptor(), greeting.liveness_port);
  if (known) inbox_->events.push_back({LinkEvent::Kind::kUp, peer.name, resumes});
}

void AcceptedPeers::refuse(int descriptor) {
  catch_up_on(descriptor);
  const auto open = connections_.find(descriptor);
  if (open == connections_.end() || open->second.cut_off || open->second.peer != nullptr) return;
  inbox_->events.push_back({LinkEvent::Kind::kRefused, open->second.address});
  cut_off(descriptor);
}

// Only when there is nothing to read, since a connection's last words may follow the news of its
// end.
void AcceptedPeers::forget_closed_arrivals() {
  std::erase_if(arrivals_, [this](const auto& each) {
    const auto open = connections_.find(each.second.descriptor);
    return open == connections_.end() || open->second.number != each.second.connection;
  });
}

void AcceptedPeers::attach(Peer& peer, int descriptor, std::uint16_t liveness_port) {
  // After a cut, this end of the last connection is still open.
  const int last = std::exchange(peer.descriptor, -1);
  if (last >= 0) connections_.at(last).peer = nullptr;
  if (last != descriptor) cut_off(last);
  const auto open = connections_.find(descriptor);
  if (open == connections_.end() || open->second.cut_off || open->second.peer != nullptr) {
    // It has closed already. If two peers claim a descriptor, there is no telling whose has.
    cut_off(descriptor);
    return detach(peer);
  }
  open->second.peer = &peer;
  peer.descriptor = descriptor;
  // Only the address that the peer calls from is ever probed.
  const Endpoint liveness{open->second.address, liveness_port};
  if (!liveness.host.empty() && liveness.text() != peer.liveness.text()) {
    peer.liveness = liveness;
    peer.liveness_shows = false;
  }
  watches_.erase(peer.name);
  if (!peer.liveness_shows) watch(peer);
}

void AcceptedPeers::detach(Peer& peer) {
  peer.descriptor = -1;
  peer.session.disconnect();
  watch(peer);
}

void AcceptedPeers::watch(Peer& peer) {
  Watch& watch = watches_[peer.name] = {now_};
  if (peer.liveness.port != 0) watch.probe.emplace(peer.liveness, now_, kLongestWatchPause);
}

Seconds AcceptedPeers::add_to(PollItems& items) {
  router_.add_to(items);
  Seconds due = Seconds::max();
  for (const auto& [name, watch] : watches_) {
    if (watch.probe) due = std::min(due, watch.probe->add_to(items));
  }
  return due;
}

void AcceptedPeers::advance(Seconds now, bool has_events) {
  now_ = now;
  if (has_events) {
    read_events();
    cut_off_strangers();
  }
  if (!watches_.empty()) follow_watches();
}

void AcceptedPeers::tick() {
  for (auto& [name, peer] : peers_) peer.session.tick(peer.descriptor);
  cut_off_floods();
}

bool AcceptedPeers::seems_gone(Peer& peer, Watch& watch) {
  const auto answer = watch.probe ? watch.probe->advance(now_) : PortProbe::Answer::kNone;
  if (answer == PortProbe::Answer::kOpen) peer.liveness_shows = true;
  if (peer.descriptor >= 0) {
    if (answer != PortProbe::Answer::kNone || now_ - watch.since > kLivenessTrial)
      watch.probe.reset();
    return false;
  }
  return peer.liveness_shows ? answer == PortProbe::Answer::kRefused
                             : now_ - watch.since > patience_;
}

void AcceptedPeers::follow_watches() {
  std::vector<PeerId> gone;
  std::multimap<Seconds, PeerId> awaited;
  for (auto entry = watches_.begin(); entry != watches_.end();) {
    Peer& peer = peers_.at(entry->first);
    if (seems_gone(peer, entry->second)) {
      gone.push_back(peer.name);
    } else if (peer.descriptor < 0) {
      awaited.emplace(entry->second.since, peer.name);
    }
    const bool tried = peer.descriptor >= 0 && !entry->second.probe;
    entry = tried ? watches_.erase(entry) : std::next(entry);
  }
  for (; awaited.size() > most_awaited_; awaited.erase(awaited.begin())) {
    gone.push_back(awaited.begin()->second);
  }
  // Their last messages come first, and a new greeting may be among those.
  while (!gone.empty() && read()) continue;
  for (const PeerId& name : gone) {
    if (peers_.contains(name) && descriptor(name) < 0) end(name);
  }
}

void AcceptedPeers::end(PeerId name) {
  hang_up(name);
  inbox_->events.push_back({LinkEvent::Kind::kDown, std::move(name)});
}

void AcceptedPeers::read_events() {
  while (const std::optional<Router::Event> event = router_.next_event()) {
    if (event->kind == ZMQ_EVENT_ACCEPTED) {
      connections_[event->descriptor] = {peer_address(event->descriptor), ++connections_made_};
    } else if ((event->kind & kHandshakeFailures) != 0) {
      refusing_ = true;
    } else if (event->kind == ZMQ_EVENT_DISCONNECTED) {
      const auto open = connections_.extract(event->descriptor);
      if (open && open.mapped().peer != nullptr) {
        detach(*open.mapped().peer);
      } else if (open && refusing_) {
        inbox_->events.push_back({LinkEvent::Kind::kRefused, open.mapped().address});
      }
      refusing_ = false;
    }
  }
}

// ZeroMQ hands a connection to another I/O thread before it reports it, so the first message may
// come first. An unknown connection has closed only if its descriptor has.
void AcceptedPeers::catch_up_on(int descriptor) {
  read_events();
  const Time end = Clock::now() + kLongestWaitForAnEvent;
  while (!connections_.contains(descriptor) && bound_port(descriptor) == port_ &&
         Clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    read_events();
  }
}

void AcceptedPeers::cut_off(int descriptor) {
  auto open = connections_.find(descriptor);
  if (open == connections_.end()) return;
  const std::uint64_t number = open->second.number;
  open->second.cut_off = true;
  if (Peer* peer = std::exchange(open->second.peer, nullptr)) detach(*peer);
  // ZeroMQ reports a connection's end before it closes it. If there is no such report after the
  // copy was made, the copy is of that connection, and not of a later one with its descriptor.
  const FileDescriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  read_events();
  open = connections_.find(descriptor);
  if (open == connections_.end() || open->second.number != number) return;
  // The news of a connection's end may also have overtaken that of its beginning.
  const int socket = copy ? copy.get() : descriptor;
  if (bound_port(socket) == port_) ::shutdown(socket, SHUT_RDWR);
}

// ZeroMQ accepts without limit, and would let idle strangers take all of our descriptors.
void AcceptedPeers::cut_off_strangers() {
  if (connections_.size() <= most_idle_) return;
  while (read()) continue;
  std::map<std::uint64_t, int> silent;
  for (const auto& [descriptor, connection] : connections_) {
    if (connection.peer == nullptr && !connection.cut_off) silent[connection.number] = descriptor;
  }
  for (; silent.size() > most_idle_; silent.erase(silent.begin())) {
    const auto [number, descriptor] = *silent.begin();
    const auto open = connections_.find(descriptor);
    if (open != connections_.end() && open->second.number == number) cut_off(descriptor);
  }
}

// A ticket that was overheard at another job with the same secret passes the handshake once, and
// ZeroMQ would keep all of a message that never ends.
void AcceptedPeers::cut_off_floods() {
  // More than a kernel holds, so the greeting of a peer that has sent as much can be read.
  constexpr std::uint64_t kMostBytesBeforeGreeting = std::uint64_t{32} << 20;
  std::map<int, std::uint64_t> floods;
  for (const auto& [descriptor, connection] : connections_) {
    if (connection.peer == nullptr && !connection.cut_off &&
        read_tcp_state(descriptor).bytes_received > kMostBytesBeforeGreeting) {
      floods[descriptor] = connection.number;
    }
  }
  while (!floods.empty() && read()) continue;
  for (const auto& [descriptor, number] : floods) {
    const auto open = connections_.find(descriptor);
    if (open != connections_.end() && open->second.number == number) refuse(descriptor);
  }
}

}  // namespace paceline
