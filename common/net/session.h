#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "common/net/envelope.h"

namespace paceline {

enum class Receipt : std::uint8_t {
  kNothing,
  kMessage,    // hand it on
  kConnected,  // messages flow on a new connection
  kEnded,      // the peer does not know the session, or has broken its rules
  kDamaged,    // the connection has changed a message, and must be replaced
};

// One end of a stream of messages that outlives its connections. Touches no socket and no clock.
//
// On each new connection the two ends tell each other how much they have received, and from then on
// ignore the earlier ones. So only a message that has not arrived is ever written again, and memory
// that it borrows may change as a result of its arrival, as a gradient does with the reply.
template <typename Message>
class Session {
 public:
  struct Outgoing {
    Envelope envelope;
    Message* message = nullptr;  // for kData; valid until the peer has received it
  };

  // Makes this the dialling end, and gives up the last connection for a new one. On the first,
  // messages need not wait for the answer, since none can have arrived.
  void dial() {
    dials_ = true;
    flowing_ = ++connection_ == 1;
    due_ = established() ? Kind::kResume : Kind::kOpen;
  }

  // Nothing more can be written. What the connection has carried may still be received.
  void disconnect() {
    flowing_ = false;
    due_.reset();
  }

  void send(Message message) { kept_.push_back(std::move(message)); }

  // Every envelope acknowledges. This asks for one even if there is no message.
  void acknowledge() {
    if (flowing_ && !due_) due_ = Kind::kAcknowledgement;
  }

  // What to write on the present connection.
  std::optional<Outgoing> next() {
    Outgoing outgoing{{.connection = connection_, .received = received_}};
    if (due_) {
      outgoing.envelope.kind = *std::exchange(due_, std::nullopt);
    } else if (flowing_ && written_ < sent()) {
      outgoing.message = &kept_[written_ - acknowledged_];
      outgoing.envelope.number = written_++;
    } else {
      return std::nullopt;
    }
    reported_ = received_;
    return outgoing;
  }

  Receipt receive(const Envelope& envelope) {
    if (envelope.greets() ? dials_ || envelope.connection <= connection_
                          : envelope.connection != connection_) {
      return Receipt::kNothing;
    }
    if (envelope.kind == Kind::kUnknown || !release(envelope.received)) return Receipt::kEnded;
    if (envelope.kind == Kind::kAcknowledgement) return Receipt::kNothing;
    if (envelope.kind != Kind::kData) return connect(envelope);
    if (envelope.number != received_) return Receipt::kEnded;
    ++received_;
    return Receipt::kMessage;
  }

  // Whether the peer has ever been heard.
  bool established() const { return answered_ > 0; }
  bool owes_acknowledgement() const { return reported_ < received_; }
  bool awaits_acknowledgement() const { return !kept_.empty(); }
  std::uint64_t acknowledged() const { return acknowledged_; }

 private:
  using Kind = Envelope::Kind;

  std::uint64_t sent() const { return acknowledged_ + kept_.size(); }

  bool release(std::uint64_t count) {
    if (count < acknowledged_ || count > sent()) return false;
    for (; acknowledged_ < count; ++acknowledged_) kept_.pop_front();
    written_ = std::max(written_, count);
    return true;
  }

  Receipt connect(const Envelope& envelope) {
    if (envelope.greets()) {
      due_ = Kind::kAccept;
    } else if (!dials_ || answered_ == connection_) {
      return Receipt::kEnded;
    }
    answered_ = connection_ = envelope.connection;
    if (connection_ > 1) written_ = acknowledged_;
    flowing_ = true;
    return Receipt::kConnected;
  }

  std::deque<Message> kept_;  // from number `acknowledged_` on
  std::uint64_t acknowledged_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t reported_ = 0;  // of those, to the peer
  std::uint32_t connection_ = 0;
  std::uint32_t answered_ = 0;  // the last connection on which the two ends met
  std::optional<Kind> due_;     // before any message
  bool dials_ = false;
  bool flowing_ = false;
};

}  // namespace paceline
