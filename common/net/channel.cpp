#include "common/net/channel.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/thread_team.h"
#include "common/net/accepted_peers.h"
#include "common/net/dialled_peers.h"

namespace paceline {

struct Channel::State {
  // ZeroMQ names an I/O thread by a bit of a word.
  explicit State(int lanes) : team(std::min(lanes, 64)), context(team.size()) {}

  // Calls `action` on whichever of the two exist.
  template <typename Action>
  void for_each_side(Action action) {
    if (accepted) action(*accepted);
    if (dialled) action(*dialled);
  }

  RoutedSession* session(const PeerId& peer) {
    RoutedSession* found = nullptr;
    for_each_side([&](auto& side) { found = found != nullptr ? found : side.session(peer); });
    return found;
  }

  Seconds now() { return clock.advance(Clock::now()); }

  ThreadTeam team;
  zmq::context_t context;
  ChannelInbox inbox;
  std::optional<AcceptedPeers> accepted;
  std::optional<DialledPeers> dialled;
  std::vector<PeerId> queued;
  AwakeClock clock;
  Seconds next_tick{0};
};

Channel::Channel(int lanes) : state_(std::make_unique<State>(lanes)) {}

Channel::Channel(FileDescriptor listener, const Protection& protection, std::size_t expected_peers,
                 int lanes)
    : Channel(lanes) {
  state_->accepted.emplace(state_->context, state_->inbox, std::move(listener), protection,
                           expected_peers);
}

Channel::~Channel() = default;

void Channel::dial(const Endpoint& endpoint, const PeerId& peer, const Protection& protection,
                   int lane) {
  invariant(!peer.starts_with('#'), "a dialled peer has an accepted one's name");
  if (!state_->dialled) state_->dialled.emplace(state_->context, state_->inbox);
  state_->dialled->dial(endpoint, peer, protection, lane % state_->team.size(), state_->now());
}

void Channel::hang_up(const PeerId& peer) {
  state_->for_each_side([&](auto& side) { side.hang_up(peer); });
  const auto concerns_peer = [&](const auto& news) { return news.peer == peer; };
  std::erase_if(state_->inbox.deliveries, concerns_peer);
  std::erase_if(state_->inbox.events, concerns_peer);
}

void Channel::set_patience(Seconds patience) { state_->accepted.value().set_patience(patience); }

bool Channel::send(const PeerId& peer, const std::string& header, std::vector<Payload> payloads) {
  RoutedSession* session = state_->session(peer);
  if (session == nullptr) return false;
  session->queue(header, std::move(payloads));
  session->flush();
  return true;
}

void Channel::queue(const PeerId& peer, const std::string& header, std::vector<Payload> payloads) {
  // Alone, it is best to seal what has just been made, while it is in the cache.
  if (state_->team.size() == 1) {
    send(peer, header, std::move(payloads));
  } else if (RoutedSession* session = state_->session(peer)) {
    session->queue(header, std::move(payloads));
    state_->queued.push_back(peer);
  }
}

void Channel::flush() {
  if (state_->queued.empty()) return;
  std::vector<RoutedSession*> sessions;
  std::vector<OutgoingMessage> messages;
  for (const PeerId& peer : std::exchange(state_->queued, {})) {
    RoutedSession* session = state_->session(peer);
    while (auto message = session != nullptr ? session->pack_next() : std::nullopt) {
      sessions.push_back(session);
      messages.push_back(std::move(*message));
    }
  }
  seal_together(messages, state_->team);
  for (std::size_t i = 0; i < messages.size(); ++i) sessions[i]->write(std::move(messages[i]));
}

ThreadTeam& Channel::team() { return state_->team; }

std::optional<Delivery> Channel::receive() {
  std::deque<Delivery>& deliveries = state_->inbox.deliveries;
  ThreadTeam& team = state_->team;
  for (bool more = true; deliveries.empty() && std::exchange(more, false);) {
    state_->for_each_side(
        [&](auto& side) { more |= team.size() == 1 ? side.read() : side.read_several(team); });
  }
  if (deliveries.empty()) return std::nullopt;
  Delivery delivery = std::move(deliveries.front());
  deliveries.pop_front();
  return delivery;
}

void Channel::acknowledge(const PeerId& peer) {
  if (RoutedSession* session = state_->session(peer)) session->acknowledge();
}

bool Channel::awaits_acknowledgement(const PeerId& peer) const {
  const RoutedSession* session = state_->session(peer);
  return session != nullptr && session->awaits_acknowledgement();
}

int Channel::descriptor(const PeerId& peer) const {
  int found = -1;
  state_->for_each_side([&](auto& side) { found = std::max(found, side.descriptor(peer)); });
  return found;
}

std::vector<LinkEvent> Channel::take_events() {
  ChannelInbox& inbox = state_->inbox;
  const auto must_wait = [&](const LinkEvent& event) {
    return event.kind == LinkEvent::Kind::kDown &&
           std::ranges::count(inbox.deliveries, event.peer, &Delivery::peer) > 0;
  };
  const auto end = std::ranges::find_if(inbox.events, must_wait);
  std::vector<LinkEvent> events(inbox.events.begin(), end);
  inbox.events.erase(inbox.events.begin(), end);
  return events;
}

void Channel::wait(Seconds timeout, std::initializer_list<int> descriptors) {
  State& state = *state_;
  PollItems items;
  for (const int descriptor : descriptors) items.push_back({nullptr, descriptor, ZMQ_POLLIN, 0});
  Seconds due = state.next_tick;
  const std::size_t accepted_events = items.size();
  if (state.accepted) due = std::min(due, state.accepted->add_to(items));
  const std::size_t dialled_events = items.size();
  if (state.dialled) due = std::min(due, state.dialled->add_to(items));

  const bool has_news = !state.inbox.deliveries.empty() || !state.inbox.events.empty();
  poll_for(items, has_news ? Seconds(0) : std::min(timeout, due - state.now()));

  const Seconds now = state.now();
  if (state.accepted) state.accepted->advance(now, items[accepted_events].revents != 0);
  if (state.dialled) state.dialled->advance(now, items[dialled_events].revents != 0);
  if (now < state.next_tick) return;
  state.next_tick = now + kSessionTick;
  if (state.accepted) state.accepted->tick();
  if (state.dialled) state.dialled->tick(now);
}

}  // namespace paceline
