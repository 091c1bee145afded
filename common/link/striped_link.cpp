#include "common/link/striped_link.h"

#include <algorithm>

#include "proto/accounts.pb.h"

namespace paceline {

StripedLink::StripedLink(LinkContext& context, PeerId peer)
    : context_(&context), peer_(std::move(peer)) {
  flows_.emplace_back(context_->uplink, context_->wakeup);
}

void StripedLink::connected(int stripe) {
  while (std::ssize(flows_) <= stripe) flows_.emplace_back(context_->uplink, context_->wakeup);
  flows_[stripe].connected(context_->channel->descriptor(peer_, stripe));
}

std::size_t StripedLink::in_use() const {
  // Well above a gigabit, and well below what one thread can write.
  constexpr double kRateForAStripe = 200e6;
  if (context_->lanes.forced) return flows_.size();
  return std::min(flows_.size(), 1 + static_cast<std::size_t>(fastest_ / kRateForAStripe));
}

std::optional<std::size_t> StripedLink::open_stripe() {
  const Time now = Clock::now();
  const std::size_t count = in_use();
  for (std::size_t passed = 0; passed < count; ++passed) {
    const std::size_t stripe = (turn_ + passed) % count;
    if (flows_[stripe].open(now)) return stripe;
  }
  return std::nullopt;
}

// With nothing to send, `open_stripe` never gets past the first that has room.
void StripedLink::end_waits() {
  for (PeerLink& flow : flows_) {
    if (flow.is_full()) flow.open(Clock::now());
  }
}

// A chunk passes through several threads on its way. Where each must wait for a core, a message may
// hold what the process sends meanwhile: the urgent chunk behind it is that late anyway, and each
// message saved gives the cores time.
std::uint64_t StripedLink::message_elements(std::size_t stripe, std::size_t peers) const {
  constexpr double kWaits = 8;
  constexpr Seconds kLongestTime{0.016};
  const Time now = Clock::now();
  const Seconds time = std::min(kWaits * context_->delay.mean(now), kLongestTime);
  const double bytes = rate_.bytes_per_second(now) * static_cast<double>(peers) * time.count();
  const auto elements = static_cast<std::uint64_t>(bytes) / sizeof(float);
  return std::max(flows_[stripe].message_elements(peers * in_use()),
                  std::min(elements, LinkRate::kLargestMessageElements));
}

void StripedLink::queue(std::size_t stripe, std::string header, std::vector<Payload> payloads) {
  if (!payloads.empty()) {
    const Time now = Clock::now();
    rate_.add(size_in_bytes(payloads), now);
    fastest_ = std::max(fastest_, rate_.bytes_per_second(now));
    flows_[stripe].sending(payloads, now);
    turn_ = stripe + 1;
  }
  context_->channel->queue(peer_, static_cast<int>(stripe), std::move(header), std::move(payloads));
}

Seconds StripedLink::next_check(Time now) const {
  Seconds least = Seconds::max();
  for (const PeerLink& flow : flows_) least = std::min(least, flow.next_check(now));
  return least;
}

void StripedLink::add_to(wire::Account& account, int rank) {
  wire::Account stripes;
  for (int stripe = 0; stripe < std::ssize(flows_); ++stripe) {
    // The descriptor of a connection that has closed may be another's by now.
    if (context_->channel->descriptor(peer_, stripe) >= 0) flows_[stripe].add_to(stripes, rank);
  }
  if (stripes.links().empty()) return;
  wire::LinkAccount& link = *account.add_links();
  link.set_peer(rank);
  for (const wire::LinkAccount& stripe : stripes.links()) {
    link.set_bytes_sent(link.bytes_sent() + stripe.bytes_sent());
    link.set_bytes_received(link.bytes_received() + stripe.bytes_received());
    // A full network holds them all up at the same time.
    link.set_limited(std::max(link.limited(), stripe.limited()));
  }
}

}  // namespace paceline
