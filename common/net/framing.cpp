#include "common/net/framing.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

constexpr std::size_t kFrameWords = (kMaxFrameBytes - kTagBytes) / sizeof(float);
static_assert(kFrameWords >= 8 * kChunkElements);
constexpr std::size_t kHeaderPiece = std::size_t{64} << 10;

// Neither an envelope nor an offer of keys begins with this byte.
constexpr char kSealedMark = '\x0f';

std::size_t mark_bytes(std::size_t frame) { return frame == 0 ? 1 : 0; }

FramePlace place_of(const MessageSeal& seal, std::size_t frame, std::size_t frames) {
  return {seal.first_sequence + frame, static_cast<std::uint32_t>(frames - 1 - frame)};
}

// The first few of some payloads.
struct Stretch {
  std::size_t payloads = 0;
  std::size_t words = 0;
};

// Those that adjoin in memory and fit `room`, or else just the first.
Stretch find_adjoining(std::span<const Payload> payloads, std::size_t room) {
  const float* start = payloads.front().values.data();
  Stretch run{1, payloads.front().values.size()};
  for (const Payload& next : payloads.subspan(1)) {
    const std::size_t words = next.values.size();
    if (words > 0 && (next.values.data() != start + run.words || run.words + words > room)) break;
    run = {run.payloads + 1, run.words + words};
  }
  return run;
}

// A frame costs each side several system calls and packets, whatever its size, and as much as the
// copy of a few chunks. So short runs are copied together. The cipher copies all in any case.
Stretch fill_frame(std::span<const Payload> payloads, bool sealed) {
  constexpr std::size_t kWordsToLend = 4 * kChunkElements;
  Stretch frame;
  while (frame.payloads < payloads.size()) {
    const std::span<const Payload> rest = payloads.subspan(frame.payloads);
    const Stretch run = find_adjoining(rest, kFrameWords - (sealed ? frame.words : 0));
    const bool lent = !sealed && run.words >= kWordsToLend;
    if (frame.payloads > 0 && (lent || frame.words + run.words > kFrameWords)) break;
    frame = {frame.payloads + run.payloads, frame.words + run.words};
    if (lent) break;
  }
  return frame;
}

void append_sizes(std::span<const Payload> payloads, std::string& header) {
  const auto append = [&](std::size_t number) {
    const auto word = static_cast<std::uint32_t>(number);
    header.append(reinterpret_cast<const char*>(&word), sizeof(word));
  };
  for (const Payload& payload : payloads) append(payload.values.size());
  append(payloads.size());
}

// None if the header is too short for them.
std::vector<std::uint32_t> take_sizes(std::string& header) {
  std::uint32_t count = 0;
  if (header.size() < sizeof(count)) return {};
  const std::size_t end = header.size() - sizeof(count);
  std::memcpy(&count, &header[end], sizeof(count));
  if (count == 0 || count > end / sizeof(count)) return {};
  std::vector<std::uint32_t> sizes(count);
  const std::size_t begin = end - count * sizeof(count);
  std::memcpy(sizes.data(), &header[begin], end - begin);
  header.resize(begin);
  return sizes;
}

// What ZeroMQ holds until it has written a frame.
struct LentFrame {
  std::vector<std::shared_ptr<const void>> held;
  FrameBuffer copy;  // goes first, so that it is spare when `until_written` tells of room

  void hold(std::shared_ptr<const void> token) {
    if (token.use_count() > 0) held.push_back(std::move(token));
  }
};

template <typename Message>
void share_frames(std::span<Message> messages, ThreadTeam& team,
                  void (Message::*step)(std::size_t)) {
  std::vector<std::pair<Message*, std::size_t>> frames;
  std::size_t bytes = 0;
  for (Message& message : messages) {
    for (std::size_t frame = 0; frame < message.size(); ++frame) {
      frames.emplace_back(&message, frame);
      bytes += message.work(frame);
    }
  }
  team.run(frames.size(), bytes, [&](std::size_t turn, int /*thread*/) {
    (frames[turn].first->*step)(frames[turn].second);
  });
}

// Of its first `bytes`.
Payload adopt(zmq::message_t frame, std::size_t bytes) {
  const std::size_t count = bytes / sizeof(float);
  auto held = std::make_shared<zmq::message_t>(std::move(frame));
  if (reinterpret_cast<std::uintptr_t>(held->data()) % alignof(float) == 0) {
    return {{held->data<float>(), count}, held};
  }
  // Small frames lie wherever they fell in ZeroMQ's read buffer.
  auto aligned = std::make_shared<std::vector<float>>(count);
  if (count > 0) std::memcpy(aligned->data(), held->data(), count * sizeof(float));
  return {*aligned, aligned};
}

void split_into_chunks(Payload frame, std::vector<Payload>& payloads) {
  for (; frame.values.size() > kChunkElements;
       frame.values = frame.values.subspan(kChunkElements)) {
    payloads.push_back({frame.values.first(kChunkElements), frame.owner});
  }
  payloads.push_back(std::move(frame));
}

// Takes the frame's payloads off `sizes`. Where the two disagree, the frame prevails, and whoever
// reads the header will find that the payloads do not fit it.
void split_into_payloads(const Payload& frame, std::span<const std::uint32_t>& sizes,
                         std::vector<Payload>& payloads) {
  std::span<const float> rest = frame.values;
  do {
    const std::size_t words =
        sizes.empty() ? rest.size() : std::min<std::size_t>(sizes.front(), rest.size());
    if (!sizes.empty()) sizes = sizes.subspan(1);
    split_into_chunks({rest.first(words), frame.owner}, payloads);
    rest = rest.subspan(words);
  } while (!rest.empty() || (!sizes.empty() && sizes.front() == 0));
}

// The frames of a sealed message that hold its envelope and header.
std::size_t count_sealed_pieces(const std::vector<zmq::message_t>& frames) {
  std::size_t full = 0;
  while (full + 1 < frames.size() &&
         frames[full].size() == mark_bytes(full) + kHeaderPiece + kTagBytes) {
    ++full;
  }
  return full + 1;
}

}  // namespace

OutgoingMessage OutgoingMessage::bare(std::string bytes) {
  invariant(bytes.size() < kHeaderPiece, "a bare message is too long");
  OutgoingMessage message;
  message.header_ = std::move(bytes);
  message.frames_.resize(1);
  return message;
}

std::string_view OutgoingMessage::piece(std::size_t frame) const {
  return std::string_view(header_).substr(frame * kHeaderPiece, kHeaderPiece);
}

std::size_t OutgoingMessage::work(std::size_t frame) const {
  const Frame& own = frames_[frame];
  if (frame >= seal_.sealed_frames && !own.scattered) return 0;
  std::size_t bytes = own.payloads.empty() ? piece(frame).size() : 0;
  for (const Payload& payload : own.payloads) bytes += payload.values.size_bytes();
  return bytes;
}

void OutgoingMessage::seal(std::size_t frame) {
  Frame& own = frames_[frame];
  invariant(!own.copy, "a frame is sealed twice");
  if (frame >= seal_.sealed_frames) {
    if (!own.scattered) return;
    own.copy = FrameBuffer(work(frame));
    std::byte* end = own.copy.bytes().data();
    for (const Payload& payload : own.payloads) {
      const auto bytes = std::as_bytes(payload.values);
      end = std::copy_n(bytes.data(), bytes.size(), end);
    }
    return;
  }
  std::vector<FrameCipher::Part> parts;
  parts.reserve(own.payloads.size() + 1);
  if (own.payloads.empty()) parts.push_back(std::as_bytes(std::span(piece(frame))));
  for (const Payload& payload : own.payloads) parts.push_back(std::as_bytes(payload.values));
  own.copy = FrameBuffer(mark_bytes(frame) + work(frame) + kTagBytes);
  if (frame == 0) own.copy.bytes().front() = static_cast<std::byte>(kSealedMark);
  seal_.cipher->seal(place_of(seal_, frame, frames_.size()), parts,
                     own.copy.bytes().subspan(mark_bytes(frame)));
}

void OutgoingMessage::seal_all() {
  for (std::size_t frame = 0; frame < size(); ++frame) seal(frame);
}

zmq::message_t OutgoingMessage::release(std::size_t frame) {
  Frame& own = frames_[frame];
  const bool copied = frame < seal_.sealed_frames || own.scattered;
  invariant(copied == static_cast<bool>(own.copy), "a frame would leave without its seal");
  if (own.payloads.empty()) {
    const auto bytes = copied ? own.copy.bytes() : std::as_bytes(std::span(piece(frame)));
    return {bytes.data(), bytes.size()};
  }
  auto lent = std::make_unique<LentFrame>();
  std::size_t bytes = 0;
  for (Payload& payload : own.payloads) {
    bytes += payload.values.size_bytes();
    if (!copied) lent->hold(payload.owner);
    lent->hold(std::move(payload.until_written));
  }
  void* data = const_cast<float*>(own.payloads.front().values.data());
  if (copied) {
    lent->copy = std::move(own.copy);
    data = lent->copy.bytes().data();
    bytes = lent->copy.bytes().size();
  }
  return {data, bytes, [](void*, void* hint) { delete static_cast<LentFrame*>(hint); },
          lent.release()};
}

int IncomingMessage::descriptor() const {
  return ::zmq_msg_get(frames_.front().handle(), ZMQ_SRCFD);
}

std::string_view IncomingMessage::bare() const {
  return frames_.size() == 1 ? frames_.front().to_string_view() : std::string_view();
}

bool IncomingMessage::looks_sealed() const {
  return frames_.front().to_string_view().starts_with(kSealedMark);
}

std::size_t IncomingMessage::bytes() const {
  std::size_t bytes = 0;
  for (const zmq::message_t& frame : frames_) bytes += frame.size();
  return bytes;
}

std::size_t IncomingMessage::work(std::size_t frame) const {
  return frame < seal_.sealed_frames ? frames_[frame].size() : 0;
}

void IncomingMessage::open(std::size_t frame) {
  if (frame >= seal_.sealed_frames || (frame == 0 && !looks_sealed())) return;
  const std::span bytes(frames_[frame].data<std::byte>(), frames_[frame].size());
  opened_[frame] = static_cast<char>(
      seal_.cipher->open(place_of(seal_, frame, size()), bytes.subspan(mark_bytes(frame))));
}

void IncomingMessage::open_all() {
  for (std::size_t frame = 0; frame < size(); ++frame) open(frame);
}

void seal_together(std::span<OutgoingMessage> messages, ThreadTeam& team) {
  share_frames(messages, team, &OutgoingMessage::seal);
}

void open_together(std::span<IncomingMessage> messages, ThreadTeam& team) {
  share_frames(messages, team, &IncomingMessage::open);
}

Framing::Framing(const ConnectionKeys& keys)
    : sending_(std::make_shared<FrameCipher>(keys.cipher, keys.sending)),
      receiving_(std::make_shared<FrameCipher>(keys.cipher, keys.receiving)),
      stays_on_host_(keys.stays_on_host) {}

OutgoingMessage Framing::pack(const Envelope& envelope, std::string_view header,
                              std::span<Payload> payloads) {
  OutgoingMessage message;
  message.header_ = enclose(envelope, header);
  if (!payloads.empty()) append_sizes(payloads, message.header_);
  const std::size_t pieces = message.header_.size() / kHeaderPiece + 1;
  message.frames_.resize(pieces);
  while (!payloads.empty()) {
    const std::span<Payload> taken =
        payloads.first(fill_frame(payloads, seals_payloads()).payloads);
    message.frames_.push_back({taken, find_adjoining(taken, kFrameWords).payloads < taken.size()});
    payloads = payloads.subspan(taken.size());
  }
  if (sealed()) message.seal_ = {sending_, frames_sent_, stays_on_host_ ? pieces : message.size()};
  frames_sent_ += message.size();
  return message;
}

void Framing::number(IncomingMessage& message) {
  if (!sealed() || damaged_) return;
  const std::size_t count = stays_on_host_ ? count_sealed_pieces(message.frames_) : message.size();
  message.seal_ = {receiving_, frames_received_, count};
  message.opened_.resize(count);
  frames_received_ += message.size();
}

std::optional<Unpacked> Framing::unpack(IncomingMessage& message) {
  if (sealed()) {
    damaged_ = damaged_ || message.seal_.cipher != receiving_ ||
               std::ranges::count(message.opened_, 0) > 0;
  }
  if (damaged_) return std::nullopt;
  const auto contents = [&](std::size_t frame) {
    const std::string_view bytes = message.frames_[frame].to_string_view();
    if (frame >= message.seal_.sealed_frames) return bytes;
    return bytes.substr(mark_bytes(frame), bytes.size() - mark_bytes(frame) - kTagBytes);
  };
  Unpacked unpacked;
  std::string& header = unpacked.header;
  std::size_t frame = 0;
  for (bool full = true; full && frame < message.size(); ++frame) {
    full = contents(frame).size() == kHeaderPiece;
    if (header.size() <= kMaxHeaderBytes + sizeof(Envelope)) header += contents(frame);
  }
  unpacked.envelope = take_envelope(header);
  std::vector<std::uint32_t> sizes;
  if (header.size() > kMaxHeaderBytes) {
    header = "\xff";
  } else if (frame < message.size()) {
    sizes = take_sizes(header);
  }
  std::span<const std::uint32_t> left = sizes;
  for (; frame < message.size(); ++frame) {
    const std::size_t bytes = contents(frame).size();
    split_into_payloads(adopt(std::move(message.frames_[frame]), bytes), left, unpacked.payloads);
  }
  return unpacked;
}

std::optional<Unpacked> Framing::read(IncomingMessage& message) {
  if (!message.seal_.cipher) {
    number(message);
    message.open_all();
  }
  return unpack(message);
}

}  // namespace paceline
