// A connection whose traffic the input both makes and spoils. The first byte picks the cipher and
// whether the connection stays on its host; then each byte is an order, with its operands after it.
//
// Whatever is done to the frames, the receiver hands on only what was sent, in order, and stops at
// the first change. A sender that has the keys may also seal any bytes, so that what lies behind
// the tag is tried too, and so are the messages in which keys are agreed.

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <string>

#include "common/net/framing.h"
#include "common/net/session.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

using Wire = std::vector<std::string>;  // the frames of a message

void expect(bool holds) {
  if (!holds) std::abort();
}

class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::size_t byte() { return rest_.empty() ? 0 : static_cast<unsigned char>(take(1)[0]); }
  std::size_t below(std::size_t limit) {
    const std::size_t high = limit > 256 ? byte() << 8 : 0;
    return (high | byte()) % limit;
  }
  std::string text() { return std::string(take(byte())); }

 private:
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  std::string_view rest_;
};

constexpr std::size_t kPiece = 65536;

// Mostly short, and sometimes just around the end of a piece.
std::string any_header(Input& input) {
  std::string header = input.text();
  if (const std::size_t shape = input.byte(); shape >= 224) header.resize(kPiece - (shape - 224));
  return header;
}

class Connection {
 public:
  explicit Connection(std::size_t kind)
      : keys_{static_cast<Cipher>(kind % 3), (kind & 2) != 0, {1}, {1}},
        sender_(keys_),
        receiver_(keys_) {}

  void send(Input& input) {
    static const std::vector<float> memory = [] {
      std::vector<float> values(12 * kChunkElements);
      std::iota(values.begin(), values.end(), 0.0F);
      return values;
    }();
    Sent& sent = sent_.emplace_back(Sent{any_header(input)});
    for (std::size_t count = input.below(11), at = 0; count > 0; --count) {
      const std::size_t shape = input.byte();
      const std::size_t size = shape >= 250 ? kChunkElements : shape % 16;
      sent.payloads.push_back({std::span(memory).subspan(at, size), nullptr});
      at += size + shape % 2;
    }
    OutgoingMessage message = sender_.pack({.connection = 1}, sent.header, sent.payloads);
    message.seal_all();
    for (std::size_t frame = 0; frame < message.size(); ++frame)
      sent.wire.push_back(message.release(frame).to_string());
    under_way_.push_back(sent.wire);
  }

  void spoil(Input& input) {
    if (under_way_.empty()) return;
    Wire& wire = under_way_[input.below(under_way_.size())];
    const auto frame = wire.begin() + static_cast<std::ptrdiff_t>(input.below(wire.size()));
    const Wire other = sent_[input.below(sent_.size())].wire;
    const std::size_t at = input.below(frame->size() + 1);
    switch (input.below(8)) {
      case 0:
        if (at < frame->size()) (*frame)[at] = static_cast<char>(input.byte());
        break;
      case 1:
        frame->erase(at, input.byte());
        break;
      case 2:
        frame->insert(at, input.text());
        break;
      case 3:
        if (wire.size() > 1) wire.erase(frame);
        break;
      case 4:
        wire.insert(frame, other[at % other.size()]);
        break;
      case 5:
        std::swap(*frame, wire.back());
        break;
      case 6:
        wire = other;
        break;
      default:
        std::swap(wire, under_way_.front());
    }
  }

  void deliver() {
    if (under_way_.empty()) return;
    const Wire wire = std::move(under_way_.front());
    under_way_.pop_front();
    const bool sound = !receiver_.damaged();
    const Sent& sent = sent_[delivered_++];
    const bool unchanged = wire == sent.wire;
    const std::optional<Unpacked> got = receive(receiver_, wire);
    expect(got.has_value() != receiver_.damaged());
    // On one host, payloads have no tags.
    expect(got ? sound && (unchanged || keys_.stays_on_host) : !sound || !unchanged);
    if (!got) return;
    expect(got->envelope == Envelope{.connection = 1} && got->header == sent.header);
    expect(!unchanged ||
           std::ranges::equal(got->payloads, sent.payloads, [](const Payload& a, const Payload& b) {
             return std::ranges::equal(a.values, b.values);
           }));
  }

  // Any frames with good tags, and the same in clear, as the first message of a connection.
  void forge(Input& input) const {
    Wire clear(1 + input.below(4));
    for (std::string& frame : clear) frame = any_header(input);
    const FrameCipher cipher(keys_.cipher, keys_.sending);
    Wire sealed = clear;
    for (std::uint32_t frame = 0; frame < clear.size(); ++frame) {
      if (keys_.stays_on_host && frame > 0 && clear[frame - 1].size() < kPiece) break;
      std::string& bytes = sealed[frame].append(kTagBytes, '\0');
      cipher.seal({frame, static_cast<std::uint32_t>(clear.size() - 1 - frame)},
                  std::array{std::as_bytes(std::span(clear[frame]))},
                  std::as_writable_bytes(std::span(bytes)));
    }
    sealed.front().insert(0, 1, '\x0f');
    Framing keyed(keys_);
    Framing unkeyed;
    const std::optional<Unpacked> opened = receive(keyed, sealed);
    const std::optional<Unpacked> plain = receive(unkeyed, clear);
    expect(opened && plain && opened->envelope == plain->envelope &&
           opened->header == plain->header && opened->payloads.size() == plain->payloads.size());
    if (opened->envelope) Session<int>().receive(*opened->envelope);
  }

 private:
  struct Sent {
    std::string header;
    std::vector<Payload> payloads;
    Wire wire;
  };

  static std::optional<Unpacked> receive(Framing& framing, const Wire& wire) {
    std::vector<zmq::message_t> frames;
    for (const std::string& frame : wire) frames.emplace_back(frame.data(), frame.size());
    IncomingMessage message("", std::move(frames));
    std::optional<Unpacked> got = framing.read(message);
    for (const Payload& payload : got ? got->payloads : std::vector<Payload>()) {
      expect(payload.values.size() <= kChunkElements &&
             reinterpret_cast<std::uintptr_t>(payload.values.data()) % alignof(float) == 0);
      if (!payload.values.empty())
        static_cast<void>(*static_cast<const volatile float*>(&payload.values.back()));
    }
    return got;
  }

  ConnectionKeys keys_;
  Framing sender_;
  Framing receiver_;
  std::vector<Sent> sent_;
  std::deque<Wire> under_way_;
  std::size_t delivered_ = 0;
};

// Any bytes as an offer and as an answer, without a proof and with one.
void agree(Input& input) {
  const Protection protection{"secret", "here"};
  static const KeyOffer offer(protection, {"local"});
  const std::string bytes = input.text();
  expect(!answer_offer(protection, {}, bytes) && !offer.settle(bytes));
  const auto proved = [&](const std::string& purpose, const std::string& earlier) {
    return bytes +
           std::string(bytes_of(keyed_digest("secret", purpose + " at 4: here" + earlier + bytes)));
  };
  const auto answer = answer_offer(protection, {}, proved("offer", ""));
  expect(!answer ||
         (!answer->keys.stays_on_host && answer->keys.sending != answer->keys.receiving));
  if (const auto keys = offer.settle(proved("answer", offer.message())))
    expect(Framing(*keys).sealed());
}

}  // namespace
}  // namespace paceline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  paceline::Input input({reinterpret_cast<const char*>(data), size});
  paceline::Connection connection(input.byte());
  for (int orders = 0; orders < 24 && !input.empty(); ++orders) {
    switch (input.below(5)) {
      case 0:
        connection.send(input);
        break;
      case 1:
        connection.spoil(input);
        break;
      case 2:
        connection.deliver();
        break;
      case 3:
        connection.forge(input);
        break;
      default:
        paceline::agree(input);
    }
  }
  return 0;
}
