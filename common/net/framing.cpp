#include "common/net/framing.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

constexpr std::size_t kFrameChunks = 8;
static_assert(kFrameChunks * kChunkElements * sizeof(float) + kTagBytes <= kMaxFrameBytes);
constexpr std::size_t kHeaderPiece = std::size_t{64} << 10;

// Neither an envelope nor an offer of keys begins with this byte.
constexpr char kSealedMark = '\x0f';

std::size_t mark_bytes(std::size_t frame) { return frame == 0 ? 1 : 0; }

FramePlace place_of(const MessageSeal& seal, std::size_t frame, std::size_t frames) {
  return {seal.first_sequence + frame, static_cast<std::uint32_t>(frames - 1 - frame)};
}

// How many of `payloads` go in the next frame. A frame costs several system calls on each side,
// whatever its size. Unless it `gathers` them, they must adjoin in memory.
std::size_t count_for_frame(std::span<const Payload> payloads, bool gathers) {
  std::size_t count = 1;
  for (; count < std::min(payloads.size(), kFrameChunks); ++count) {
    const std::span<const float> last = payloads[count - 1].values;
    const std::span<const float> next = payloads[count].values;
    if (last.size() != kChunkElements || next.empty() || next.size() > kChunkElements) break;
    if (!gathers && next.data() != last.data() + last.size()) break;
  }
  return count;
}

// What ZeroMQ holds until it has written a frame.
struct LentFrame {
  std::array<Payload, kFrameChunks> payloads;
  FrameBuffer sealed;  // goes first, so that it is spare when `until_written` tells of room
};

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

void OutgoingMessage::seal(std::size_t frame) {
  if (frame >= seal_.sealed_frames) return;
  Frame& own = frames_[frame];
  invariant(!own.sealed, "a frame is sealed twice");
  std::array<FrameCipher::Part, kFrameChunks> parts;
  std::size_t count = 0;
  if (own.payloads.empty()) parts[count++] = std::as_bytes(std::span(piece(frame)));
  for (const Payload& payload : own.payloads) parts[count++] = std::as_bytes(payload.values);
  std::size_t size = mark_bytes(frame) + kTagBytes;
  for (const FrameCipher::Part& part : parts) size += part.size();
  own.sealed = FrameBuffer(size);
  if (frame == 0) own.sealed.bytes().front() = static_cast<std::byte>(kSealedMark);
  seal_.cipher->seal(place_of(seal_, frame, frames_.size()), std::span(parts).first(count),
                     own.sealed.bytes().subspan(mark_bytes(frame)));
}

void OutgoingMessage::seal_all() {
  for (std::size_t frame = 0; frame < size(); ++frame) seal(frame);
}

zmq::message_t OutgoingMessage::release(std::size_t frame) {
  Frame& own = frames_[frame];
  const bool sealed = frame < seal_.sealed_frames;
  invariant(sealed == static_cast<bool>(own.sealed), "a frame would leave without its seal");
  if (own.payloads.empty()) {
    const auto bytes = sealed ? own.sealed.bytes() : std::as_bytes(std::span(piece(frame)));
    return {bytes.data(), bytes.size()};
  }
  auto lent = std::make_unique<LentFrame>();
  std::size_t clear_bytes = 0;
  for (std::size_t i = 0; i < own.payloads.size(); ++i) {
    Payload& payload = own.payloads[i];
    clear_bytes += payload.values.size_bytes();
    lent->payloads[i] = {{}, sealed ? nullptr : payload.owner, std::move(payload.until_written)};
  }
  lent->sealed = std::move(own.sealed);
  void* data = const_cast<float*>(own.payloads.front().values.data());
  if (sealed) data = lent->sealed.bytes().data();
  return {data, clear_bytes + (sealed ? kTagBytes : 0),
          [](void*, void* hint) { delete static_cast<LentFrame*>(hint); }, lent.release()};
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

void IncomingMessage::open(std::size_t frame) {
  if (frame >= seal_.sealed_frames || (frame == 0 && !looks_sealed())) return;
  const std::span bytes(frames_[frame].data<std::byte>(), frames_[frame].size());
  opened_[frame] = static_cast<char>(
      seal_.cipher->open(place_of(seal_, frame, size()), bytes.subspan(mark_bytes(frame))));
}

void IncomingMessage::open_all() {
  for (std::size_t frame = 0; frame < size(); ++frame) open(frame);
}

Framing::Framing(const ConnectionKeys& keys)
    : sending_(std::make_shared<FrameCipher>(keys.cipher, keys.sending)),
      receiving_(std::make_shared<FrameCipher>(keys.cipher, keys.receiving)),
      stays_on_host_(keys.stays_on_host) {}

OutgoingMessage Framing::pack(const Envelope& envelope, std::string_view header,
                              std::span<Payload> payloads) {
  OutgoingMessage message;
  message.header_ = enclose(envelope, header);
  const std::size_t pieces = message.header_.size() / kHeaderPiece + 1;
  message.frames_.reserve(pieces + payloads.size());
  message.frames_.resize(pieces);
  while (!payloads.empty()) {
    const std::size_t count = count_for_frame(payloads, seals_payloads());
    message.frames_.push_back({payloads.first(count)});
    payloads = payloads.subspan(count);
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
  if (header.size() > kMaxHeaderBytes) header = "\xff";
  for (; frame < message.size(); ++frame) {
    const std::size_t bytes = contents(frame).size();
    split_into_chunks(adopt(std::move(message.frames_[frame]), bytes), unpacked.payloads);
  }
  return unpacked;
}

std::optional<Unpacked> Framing::read(IncomingMessage& message) {
  number(message);
  message.open_all();
  return unpack(message);
}

}  // namespace paceline
