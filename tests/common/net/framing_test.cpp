#include "common/net/framing.h"

#include <sodium.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>

#include "common/base/random.h"
#include "common/protocol/chunk_layout.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

using Wire = std::vector<std::string>;  // the frames of a message

const Protection kJobProtection{"secret", "here"};

struct KeyedEnds {
  explicit KeyedEnds(const ConnectionEnd& dialling = {}, const ConnectionEnd& listening = {}) {
    const KeyOffer offer(kJobProtection, dialling);
    const KeyAnswer answer = answer_offer(kJobProtection, listening, offer.message()).value();
    dialler = offer.settle(answer.message).value();
    listener = answer.keys;
  }

  ConnectionKeys dialler;
  ConnectionKeys listener;
};

Wire pack_frames(Framing& framing, const std::string& header, std::vector<Payload> payloads) {
  OutgoingMessage message = framing.pack({.connection = 1}, header, payloads);
  for (std::size_t frame = message.size(); frame-- > 0;) message.seal(frame);
  Wire wire;
  for (std::size_t frame = 0; frame < message.size(); ++frame)
    wire.push_back(message.release(frame).to_string());
  return wire;
}

std::optional<Unpacked> unpack_frames(Framing& framing, const Wire& wire) {
  std::vector<zmq::message_t> frames;
  for (const std::string& frame : wire) frames.emplace_back(frame.data(), frame.size());
  IncomingMessage message("", std::move(frames));
  return framing.read(message);
}

std::vector<Payload> small_payloads() {
  return {copy_payload(std::vector<float>(5, 1)), copy_payload(std::vector<float>(5, 2))};
}

Cipher any_cipher() { return GENERATE(Cipher::kAesGcm, Cipher::kChaChaPoly, Cipher::kAesOcb); }

TEST_CASE("a sealed message opens as it was sent and shows nothing on its way") {
  const Cipher cipher = any_cipher();
  const std::string local_name = GENERATE("", "one host");
  const KeyedEnds keys({local_name, cipher}, {local_name, cipher});
  Framing sender(keys.dialler);
  Framing receiver(keys.listener);
  Random random(3);
  const std::vector<float> memory(40 * kChunkElements, 1.5F);
  const std::string_view run(reinterpret_cast<const char*>(memory.data()), 16);
  const std::size_t piece = 65536 - enclose({}, "").size();
  for (const std::size_t size : {std::size_t{0}, piece - 1, piece, piece + 1, piece + 65536}) {
    std::vector<Payload> payloads;
    for (std::size_t count = 1 + random.below(20), at = 0; count > 0; --count) {
      const std::size_t length = random.below(4) > 0 ? kChunkElements : random.below(3) * 4099;
      payloads.push_back({std::span(memory).subspan(at, length), nullptr});
      at += length + random.below(2);
    }
    const std::string header(size, 'h');
    const Wire wire = pack_frames(sender, header, payloads);
    const std::string all = std::accumulate(wire.begin(), wire.end(), std::string());
    CHECK(all.find("hhhhhhhhhhhhhhhh") == std::string::npos);
    CHECK((all.find(run) == std::string::npos) == local_name.empty());
    const std::optional<Unpacked> got = unpack_frames(receiver, wire);
    REQUIRE(got);
    CHECK((got->envelope == Envelope{.connection = 1}));
    CHECK((got->header == header));
    CHECK(std::ranges::equal(got->payloads, payloads, [](const Payload& a, const Payload& b) {
      return std::ranges::equal(a.values, b.values);
    }));
  }
}

TEST_CASE("no change to a sealed message goes unseen and nothing opens after one") {
  const Cipher cipher = any_cipher();
  const KeyedEnds keys({"", cipher}, {"", cipher});
  Framing sender(keys.dialler);
  const Wire first = pack_frames(sender, "first", small_payloads());
  const Wire second = pack_frames(sender, "other", small_payloads());
  const Wire third = pack_frames(sender, "third", small_payloads());

  // In place of the second.
  std::vector<Wire> forgeries{first, third};
  for (std::size_t frame = 0; frame < second.size(); ++frame) {
    for (std::size_t bit = 0; bit < 8 * second[frame].size(); ++bit) {
      char& byte = forgeries.emplace_back(second)[frame][bit / 8];
      byte = static_cast<char>(byte ^ (1 << bit % 8));
    }
    for (std::size_t size = 0; size < second[frame].size(); ++size)
      forgeries.emplace_back(second)[frame].resize(size);
    forgeries.emplace_back(second)[frame] += '\0';
    forgeries.emplace_back(second)[frame] = first[frame];
    forgeries.emplace_back(second).push_back(second[frame]);
    Wire& shorter = forgeries.emplace_back(second);
    shorter.erase(shorter.begin() + static_cast<std::ptrdiff_t>(frame));
    Wire& swapped = forgeries.emplace_back(second);
    std::swap(swapped[frame], swapped[(frame + 1) % second.size()]);
  }
  Wire& joined = forgeries.emplace_back(second);
  joined.insert(joined.end(), third.begin(), third.end());
  // The same place in the other direction, on another connection, and in clear.
  for (Framing other : {Framing(keys.listener), Framing(KeyedEnds().dialler), Framing()}) {
    pack_frames(other, "first", small_payloads());
    forgeries.push_back(pack_frames(other, "other", small_payloads()));
  }

  std::size_t seen = 0;
  for (const Wire& forgery : forgeries) {
    Framing receiver(keys.listener);
    seen += unpack_frames(receiver, first) && !unpack_frames(receiver, forgery) &&
            receiver.damaged() && !unpack_frames(receiver, second) &&
            !unpack_frames(receiver, third);
  }
  CHECK(seen == forgeries.size());
  Framing receiver(keys.listener);
  for (const Wire& wire : {first, second, third}) CHECK(unpack_frames(receiver, wire));
}

TEST_CASE("a frame that has not been through the cipher neither leaves nor is handed on") {
  const KeyedEnds keys;
  Framing sender(keys.dialler);
  std::vector<zmq::message_t> frames;
  for (const std::string& frame : pack_frames(sender, "", small_payloads()))
    frames.emplace_back(frame.data(), frame.size());
  IncomingMessage half_open("", std::move(frames));
  Framing receiver(keys.listener);
  receiver.number(half_open);
  half_open.open(0);
  CHECK_FALSE(receiver.unpack(half_open));
  CHECK_THROWS_WITH(sender.pack({}).release(0), Says("without its seal"));
}

TEST_CASE("libsodium opens what OpenSSL has sealed with a new key for each stretch of frames") {
  const Digest key = keyed_digest("any", "key");
  const FrameCipher cipher(Cipher::kChaChaPoly, key);
  const std::string text = "a gradient";
  const std::array parts{std::as_bytes(std::span(text))};
  for (const std::uint64_t sequence :
       {kFramesForEachKey - 1, kFramesForEachKey, std::uint64_t{7}, std::uint64_t{1} << 40}) {
    const FramePlace place{sequence, 3};
    std::vector<unsigned char> frame(text.size() + kTagBytes);
    cipher.seal(place, parts, std::as_writable_bytes(std::span(frame)));
    Digest nonce = keyed_digest(bytes_of(key), "nonces");
    for (std::size_t i = 0; i < sizeof(sequence); ++i) nonce[i] ^= (sequence >> 8 * i) & 0xff;
    nonce[sizeof(sequence)] ^= place.following;
    const Digest own_key =
        keyed_digest(bytes_of(key), "key " + std::to_string(sequence / kFramesForEachKey));
    std::string opened(text.size(), '\0');
    CHECK(::crypto_aead_chacha20poly1305_ietf_decrypt(
              reinterpret_cast<unsigned char*>(opened.data()), nullptr, nullptr, frame.data(),
              frame.size(), nullptr, 0, nonce.data(), own_key.data()) == 0);
    CHECK(opened == text);
  }
}

TEST_CASE("threads share a cipher across a change of key") {
  const Cipher kind = any_cipher();
  const FrameCipher sealer(kind, {});
  const FrameCipher opener(kind, {});
  constexpr int kThreads = 4;
  constexpr int kFrames = 200;
  std::vector<std::future<int>> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      const std::vector<std::byte> text(5000, static_cast<std::byte>(thread));
      std::vector<std::byte> frame(text.size() + kTagBytes);
      int whole = 0;
      for (int i = 0; i < kFrames; ++i) {
        const FramePlace place{(i % 2) * kFramesForEachKey + i * kThreads + thread};
        sealer.seal(place, std::array{FrameCipher::Part(text)}, frame);
        whole += opener.open(place, frame) && std::equal(text.begin(), text.end(), frame.begin());
      }
      return whole;
    }));
  }
  for (std::future<int>& thread : threads) CHECK(thread.get() == kFrames);
  CHECK(encryption_time() > Seconds(0));
}

TEST_CASE("keys are agreed only with the same secret and place and unchanged messages") {
  const KeyOffer offer(kJobProtection, {});
  const std::string answer = answer_offer(kJobProtection, {}, offer.message()).value().message;
  CHECK(offer.settle(answer));
  CHECK_FALSE(answer_offer({"other", "here"}, {}, offer.message()));
  CHECK_FALSE(answer_offer({"secret", "there"}, {}, offer.message()));
  CHECK_FALSE(answer_offer({"", "here"}, {}, offer.message()));
  // Reflected, and replayed.
  CHECK_FALSE(offer.settle(offer.message()));
  CHECK_FALSE(answer_offer(kJobProtection, {}, answer));
  CHECK_FALSE(KeyOffer(kJobProtection, {}).settle(answer));
  CHECK(answer_offer(kJobProtection, {}, offer.message()).value().keys.receiving !=
        offer.settle(answer).value().sending);
  int accepted = 0;
  for (std::size_t bit = 0; bit < 8 * answer.size(); ++bit) {
    const auto flipped = [bit](std::string bytes) {
      bytes.at(bit / 8) = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
      return bytes;
    };
    accepted += answer_offer(kJobProtection, {}, flipped(offer.message())).has_value();
    accepted += offer.settle(flipped(answer)).has_value();
  }
  CHECK(accepted == 0);
}

TEST_CASE("AES is used only if both ends prefer it") {
  const Cipher dialling = GENERATE(Cipher::kAesGcm, Cipher::kChaChaPoly, Cipher::kAesOcb);
  const Cipher listening = GENERATE(Cipher::kAesGcm, Cipher::kChaChaPoly, Cipher::kAesOcb);
  const KeyedEnds keys({"", dialling}, {"", listening});
  CHECK((keys.dialler.cipher == keys.listener.cipher));
  CHECK((keys.dialler.cipher == Cipher::kAesGcm) ==
        (dialling == Cipher::kAesGcm && listening == Cipher::kAesGcm));
  CHECK((keys.dialler.cipher == Cipher::kChaChaPoly) ==
        (dialling == Cipher::kChaChaPoly || listening == Cipher::kChaChaPoly));
}

TEST_CASE("payloads go in clear only if both ends see one and the same local connection") {
  const std::string dialling = GENERATE("", "one", "another");
  const std::string listening = GENERATE("", "one");
  const KeyedEnds keys({dialling}, {listening});
  CHECK(keys.dialler.stays_on_host == (dialling == "one" && listening == "one"));
  CHECK(keys.listener.stays_on_host == keys.dialler.stays_on_host);
}

}  // namespace
}  // namespace paceline
