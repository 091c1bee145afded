#pragma once

// How a message becomes ZeroMQ's frames, and back. Touches no socket.
//
// The envelope and the header come first, in pieces, of which the last is the first that is not
// full. Each later frame has some whole payloads. If there are any, the header ends with their
// sizes in words and then their number, each in 32 bits. A sealed frame ends with its tag, and a
// sealed message begins with a mark.
//
// Either way there are three steps. The middle one is the arithmetic: it takes a frame at a time,
// in any order and on any threads, and in clear only copies small payloads together.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>
#include <zmq.hpp>

#include "common/base/thread_team.h"
#include "common/net/envelope.h"
#include "common/net/frame_buffer.h"
#include "common/net/key_exchange.h"
#include "common/protocol/packet.h"

namespace paceline {

// How the frames of one message are sealed.
struct MessageSeal {
  std::shared_ptr<const FrameCipher> cipher;
  std::uint64_t first_sequence = 0;
  std::size_t sealed_frames = 0;  // the first so many
};

// From Framing::pack, through `seal`, to `release`.
class OutgoingMessage {
 public:
  // Just these bytes.
  static OutgoingMessage bare(std::string bytes);

  std::size_t size() const { return frames_.size(); }

  // How many bytes `seal` reads for it.
  std::size_t work(std::size_t frame) const;
  void seal(std::size_t frame);
  void seal_all();

  // Takes the `until_written` of the frame's payloads, and holds it for as long as the result
  // lives. If it lends their memory, it shares their owners too.
  zmq::message_t release(std::size_t frame);

 private:
  friend class Framing;

  struct Frame {
    std::span<Payload> payloads;  // none: it is a piece of the header
    bool scattered = false;       // they do not adjoin in memory
    FrameBuffer copy;             // if it is sealed or scattered
  };

  std::string_view piece(std::size_t frame) const;

  std::string header_;  // with its envelope
  std::vector<Frame> frames_;
  MessageSeal seal_;
};

// From Framing::number, through `open`, to Framing::unpack.
class IncomingMessage {
 public:
  // There is at least one frame.
  IncomingMessage(std::string route, std::vector<zmq::message_t> frames)
      : route_(std::move(route)), frames_(std::move(frames)) {}

  const std::string& route() const { return route_; }
  // Of the connection on which it came, which may have closed since.
  int descriptor() const;

  // The bytes of one that is a single frame; otherwise none.
  std::string_view bare() const;
  bool looks_sealed() const;

  std::size_t size() const { return frames_.size(); }

  std::size_t bytes() const;

  // How many bytes `open` reads for it.
  std::size_t work(std::size_t frame) const;
  // In place.
  void open(std::size_t frame);
  void open_all();

 private:
  friend class Framing;

  std::string route_;
  std::vector<zmq::message_t> frames_;
  MessageSeal seal_;
  std::vector<char> opened_;  // for each sealed frame
};

// The middle step for all frames of several messages.
void seal_together(std::span<OutgoingMessage> messages, ThreadTeam& team);
void open_together(std::span<IncomingMessage> messages, ThreadTeam& team);

struct Unpacked {
  std::optional<Envelope> envelope;  // none: the sender does not speak our protocol
  std::string header;
  std::vector<Payload> payloads;
};

// One end of one connection. For one thread at a time.
class Framing {
 public:
  // In clear.
  Framing() = default;
  // On a connection that stays on its host, only envelopes and headers are sealed.
  explicit Framing(const ConnectionKeys& keys);

  bool sealed() const { return sending_ != nullptr; }
  bool seals_payloads() const { return sealed() && !stays_on_host_; }

  // Messages are written in the order of these calls. `payloads` must stay until then.
  OutgoingMessage pack(const Envelope& envelope, std::string_view header = {},
                       std::span<Payload> payloads = {});

  // In order of arrival.
  void number(IncomingMessage& message);

  // In the same order. Nothing if the message is not the next that was sent, just as it was sent.
  // From then on the connection is `damaged`, and gives nothing more.
  std::optional<Unpacked> unpack(IncomingMessage& message);
  bool damaged() const { return damaged_; }

  // All three steps, or the last for a message that has been numbered and opened.
  std::optional<Unpacked> read(IncomingMessage& message);

 private:
  std::shared_ptr<const FrameCipher> sending_;
  std::shared_ptr<const FrameCipher> receiving_;
  std::uint64_t frames_sent_ = 0;
  std::uint64_t frames_received_ = 0;
  bool stays_on_host_ = false;
  bool damaged_ = false;
};

}  // namespace paceline
