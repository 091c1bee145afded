#include "common/net/striped_channel.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

// No protobuf message begins with this byte. Random bytes follow, which name the stripe's peer.
constexpr char kStripeMark = '\x0f';
constexpr std::size_t kStripeGreetingBytes = 17;

bool greets_as_stripe(const Delivery& delivery) {
  return delivery.peer.starts_with('#') && delivery.header.size() == kStripeGreetingBytes &&
         delivery.header.front() == kStripeMark;
}

}  // namespace

void StripedChannel::dial(const Endpoint& endpoint, const PeerId& peer,
                          const Protection& protection, LaneRange lanes) {
  invariant(lanes.count <= kMostStripes, "a peer has too many stripes");
  if (lanes.count == 1) return channel_->dial(endpoint, peer, protection, lanes.first);
  dial_stripe(bundles_[peer] = {.name = peer,
                                .greeting = kStripeMark + random_bytes(kStripeGreetingBytes - 1),
                                .destination = Destination{endpoint, protection, lanes}});
}

// Each is dialled once the last is up. A listener gives a connection to the I/O thread that has the
// fewest, but counts it only a little later, so those that come at once would share a thread.
void StripedChannel::dial_stripe(Bundle& bundle) {
  const auto& [endpoint, protection, lanes] = bundle.destination.value();
  const int number = static_cast<int>(bundle.stripes.size());
  const PeerId& stripe = bundle.stripes.emplace_back(fmt::format("{}/{}", bundle.name, number));
  by_stripe_[stripe] = &bundle;
  channel_->dial(endpoint, stripe, protection, lanes.first + number);
  channel_->send(stripe, bundle.greeting);
}

void StripedChannel::accept_stripe(const Delivery& greeting) {
  const auto known = std::ranges::find_if(bundles_, [&](const auto& each) {
    return !each.second.destination && each.second.greeting == greeting.header;
  });
  const bool first = known == bundles_.end();
  Bundle& bundle =
      first ? bundles_[greeting.peer] = {greeting.peer, greeting.header} : known->second;
  const int number = static_cast<int>(bundle.stripes.size());
  bundle.stripes.push_back(greeting.peer);
  by_stripe_[greeting.peer] = &bundle;
  if (number == kMostStripes) return end(bundle.name, LinkEvent::Kind::kDown);
  if (!first) events_.push_back({{LinkEvent::Kind::kUp, bundle.name}, number});
}

void StripedChannel::close(const PeerId& peer) {
  const auto bundle = bundles_.extract(peer);
  if (!bundle) return channel_->hang_up(peer);
  for (const PeerId& stripe : bundle.mapped().stripes) {
    channel_->hang_up(stripe);
    by_stripe_.erase(stripe);
  }
}

void StripedChannel::end(PeerId peer, LinkEvent::Kind kind) {
  close(peer);
  events_.push_back({{kind, std::move(peer)}});
}

void StripedChannel::hang_up(const PeerId& peer) {
  close(peer);
  const auto concerns_peer = [&](const auto& news) { return news.peer == peer; };
  std::erase_if(deliveries_, concerns_peer);
  std::erase_if(events_, concerns_peer);
}

int StripedChannel::stripes(const PeerId& peer) const {
  const auto bundle = bundles_.find(peer);
  return bundle == bundles_.end() ? 1 : static_cast<int>(bundle->second.stripes.size());
}

// The channel knows no such name if the peer has gone.
const PeerId& StripedChannel::stripe_of(const PeerId& peer, int stripe) const {
  const auto bundle = bundles_.find(peer);
  return bundle == bundles_.end() ? peer : bundle->second.stripes.at(stripe);
}

int StripedChannel::descriptor(const PeerId& peer, int stripe) const {
  return channel_->descriptor(stripe_of(peer, stripe));
}

void StripedChannel::queue(const PeerId& peer, int stripe, std::string header,
                           std::vector<Payload> payloads) {
  if (const auto bundle = bundles_.find(peer); bundle != bundles_.end()) {
    bundle->second.order.number(header);
  }
  channel_->queue(stripe_of(peer, stripe), header, std::move(payloads));
}

void StripedChannel::send(const PeerId& peer, std::string header) {
  queue(peer, 0, std::move(header), {});
  flush();
}

bool StripedChannel::read() {
  std::optional<Delivery> delivery = channel_->receive();
  if (!delivery) return false;
  if (const auto stripe = by_stripe_.find(delivery->peer); stripe != by_stripe_.end()) {
    Bundle& bundle = *stripe->second;
    if (!bundle.order.receive({std::move(delivery->header), std::move(delivery->payloads)})) {
      end(bundle.name, LinkEvent::Kind::kDown);
      return true;
    }
    while (std::optional<MessageOrder::Message> next = bundle.order.next()) {
      deliveries_.push_back({bundle.name, std::move(next->header), std::move(next->payloads)});
    }
  } else if (greets_as_stripe(*delivery)) {
    accept_stripe(*delivery);
  } else {
    deliveries_.push_back(std::move(*delivery));
  }
  return true;
}

std::optional<Delivery> StripedChannel::receive() {
  while (deliveries_.empty()) {
    if (!read()) return std::nullopt;
  }
  Delivery delivery = std::move(deliveries_.front());
  deliveries_.pop_front();
  return delivery;
}

void StripedChannel::on_event(const LinkEvent& event) {
  // The other stripes' last messages come first.
  while (event.kind != LinkEvent::Kind::kUp && by_stripe_.contains(event.peer) && read()) continue;
  const auto stripe = by_stripe_.find(event.peer);
  if (stripe == by_stripe_.end()) return;
  Bundle& bundle = *stripe->second;
  if (event.kind != LinkEvent::Kind::kUp) return end(bundle.name, event.kind);
  const auto number =
      static_cast<int>(std::ranges::find(bundle.stripes, event.peer) - bundle.stripes.begin());
  events_.push_back({{event.kind, bundle.name, event.resumed}, number});
  if (bundle.destination && event.peer == bundle.stripes.back() &&
      number + 1 < bundle.destination->lanes.count) {
    dial_stripe(bundle);
  }
}

std::vector<StripeEvent> StripedChannel::take_events() {
  // Apart, since one stripe's end makes the others unknown.
  std::vector<LinkEvent> of_stripes;
  for (LinkEvent& event : channel_->take_events()) {
    if (by_stripe_.contains(event.peer)) {
      of_stripes.push_back(std::move(event));
    } else {
      events_.push_back({std::move(event)});
    }
  }
  for (const LinkEvent& event : of_stripes) on_event(event);
  const auto must_wait = [&](const StripeEvent& event) {
    return event.kind != LinkEvent::Kind::kUp &&
           std::ranges::count(deliveries_, event.peer, &Delivery::peer) > 0;
  };
  const auto end = std::ranges::find_if(events_, must_wait);
  std::vector<StripeEvent> events(events_.begin(), end);
  events_.erase(events_.begin(), end);
  return events;
}

void StripedChannel::wait(Seconds timeout, std::initializer_list<int> descriptors) {
  channel_->wait(deliveries_.empty() && events_.empty() ? timeout : Seconds(0), descriptors);
}

}  // namespace paceline
