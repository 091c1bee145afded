#pragma once

// Authenticated encryption of frames, through OpenSSL.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/base/clock.h"
#include "common/program/secret.h"

namespace paceline {

enum class Cipher : std::uint8_t { kAesGcm, kChaChaPoly, kAesOcb };

inline constexpr std::size_t kTagBytes = 16;
// At most 33 GiB, which is under a tenth of what TLS 1.3 allows one AES-GCM key.
inline constexpr std::uint64_t kFramesForEachKey = std::uint64_t{1} << 16;

// A frame opens only in the place for which it was sealed.
struct FramePlace {
  std::uint64_t sequence = 0;   // on its connection, from 0 in each direction
  std::uint32_t following = 0;  // frames of its message
};

// One direction of one connection. Any number of threads may use it at once, in any order.
class FrameCipher {
 public:
  using Part = std::span<const std::byte>;

  FrameCipher(Cipher cipher, const Digest& key);
  FrameCipher(const FrameCipher&) = delete;
  FrameCipher& operator=(const FrameCipher&) = delete;
  ~FrameCipher();

  // Fills `frame` with `parts`, encrypted, and then a tag. No sequence number may be sealed twice.
  void seal(FramePlace place, std::span<const Part> parts, std::span<std::byte> frame) const;

  // Decrypts all but the tag, where it lies. After false, nothing in `frame` may be used.
  [[nodiscard]] bool open(FramePlace place, std::span<std::byte> frame) const;

 private:
  class Contexts;
  std::unique_ptr<Contexts> contexts_;
};

// The one that is fast on this processor.
Cipher preferred_cipher();
// The same for a connection, where OCB takes the place of GCM if that is slow in this OpenSSL.
Cipher connection_cipher();

// Of the library that is loaded, such as "3.0.15".
std::string openssl_version();

// Whether a later OpenSSL has much faster code for this processor.
bool openssl_is_outdated();

// The processor time that this process has spent on sealing and opening, judged by a sample.
Seconds encryption_time();

}  // namespace paceline
