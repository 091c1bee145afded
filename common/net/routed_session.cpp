#include "common/net/routed_session.h"

#include <bit>
#include <utility>

#include "common/base/error.h"
#include "common/net/tcp_state.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

// The peer keeps what is not acknowledged. In an exchange, pushes and replies acknowledge each
// other, so these matter only where traffic goes one way or has paused.
constexpr std::size_t kBytesToAcknowledgeAtOnce = std::size_t{4} << 20;
constexpr std::size_t kBytesToAcknowledgeSoon = std::size_t{64} << 10;
constexpr int kTicksOfSoon = 2;
// Longer than between heartbeats, which then suffice.
constexpr int kMostIdleTicks = 6;
// By then a peer that runs has long acknowledged.
constexpr std::uint64_t kTicksOfStall = 16;

}  // namespace

void RoutedSession::dial(std::string route, Framing framing, std::uint16_t liveness_port) {
  route_ = std::move(route);
  framing_ = std::move(framing);
  liveness_port_ = liveness_port;
  session_.dial();
  flush();
}

void RoutedSession::queue(const std::string& header, std::vector<Payload> payloads) {
  // The peer would close each connection that such a frame came on, for ever.
  for (const Payload& payload : payloads) {
    invariant(payload.values.size_bytes() + kTagBytes <= kMaxFrameBytes,
              "a payload is too large for a frame");
  }
  session_.send({header, std::move(payloads)});
}

void RoutedSession::acknowledge() {
  session_.acknowledge();
  flush();
}

bool RoutedSession::accept(const Envelope& greeting, const std::string& route, Framing& framing) {
  if (session_.receive(greeting) != Receipt::kConnected) return false;
  route_ = route;
  framing_ = std::move(framing);
  stalled_ticks_ = 0;
  flush();
  return true;
}

Receipt RoutedSession::receive(IncomingMessage& incoming, const PeerId& peer, ChannelInbox& inbox) {
  if (framing_.damaged()) return Receipt::kNothing;
  std::optional<Unpacked> message = framing_.read(incoming);
  if (!message) return Receipt::kDamaged;
  const Receipt receipt =
      message->envelope ? session_.receive(*message->envelope) : Receipt::kEnded;
  if (receipt == Receipt::kConnected) {
    stalled_ticks_ = 0;
    flush();
  } else if (receipt == Receipt::kMessage) {
    bytes_received_ += message->header.size();
    for (const Payload& payload : message->payloads) bytes_received_ += payload.values.size_bytes();
    inbox.deliveries.push_back({peer, std::move(message->header), std::move(message->payloads)});
    if (bytes_received_ >= kBytesToAcknowledgeAtOnce) acknowledge();
  }
  return receipt;
}

void RoutedSession::tick(int descriptor) {
  flush_out_stall(descriptor);
  if (!session_.owes_acknowledgement()) return;
  const int most = bytes_received_ >= kBytesToAcknowledgeSoon ? kTicksOfSoon : kMostIdleTicks;
  if (++idle_ticks_ >= most) acknowledge();
}

// If bytes were cut out of the last frames, or a length was raised, the peer waits for the rest and
// sees no damage. Padding longer than any frame makes it see. Unlike a new connection, that costs a
// peer that is merely frozen or busy nothing.
void RoutedSession::flush_out_stall(int descriptor) {
  const bool moved = std::exchange(stalled_at_, session_.acknowledged()) != session_.acknowledged();
  if (moved || !framing_.seals_payloads() || !session_.awaits_acknowledgement()) {
    stalled_ticks_ = 0;
    return;
  }
  if (count_unacknowledged_bytes(descriptor) != 0U) return;
  if (++stalled_ticks_ < kTicksOfStall || !std::has_single_bit(stalled_ticks_)) return;
  session_.acknowledge();
  const auto outgoing = session_.next();
  if (!outgoing) return;
  const std::vector<float> zeros(kChunkElements);
  std::vector<Payload> padding(kMaxFrameBytes / sizeof(float) / zeros.size() + 1, {zeros, nullptr});
  OutgoingMessage message = pack(outgoing->envelope, {}, padding);
  message.seal_all();
  write(std::move(message));
}

void RoutedSession::flush() {
  while (std::optional<OutgoingMessage> message = pack_next()) {
    message->seal_all();
    write(std::move(*message));
  }
}

std::optional<OutgoingMessage> RoutedSession::pack_next() {
  auto outgoing = session_.next();
  if (!outgoing) return std::nullopt;
  Envelope& envelope = outgoing->envelope;
  envelope.session = id_;
  envelope.liveness_port = liveness_port_;
  Packet<std::string>* message = outgoing->message;
  return message != nullptr ? pack(envelope, message->header, message->payloads)
                            : pack(envelope, {}, {});
}

OutgoingMessage RoutedSession::pack(const Envelope& envelope, std::string_view header,
                                    std::span<Payload> payloads) {
  bytes_received_ = 0;
  idle_ticks_ = 0;
  return framing_.pack(envelope, header, payloads);
}

void RoutedSession::write(OutgoingMessage message) {
  if (!router_->write(route_, std::move(message))) session_.disconnect();
}

}  // namespace paceline
