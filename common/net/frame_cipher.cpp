#include "common/net/frame_cipher.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <sys/auxv.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <ctime>
#include <mutex>
#include <optional>
#include <vector>

#include "common/base/error.h"

namespace paceline {
namespace {

using Nonce = std::array<unsigned char, sizeof(std::uint64_t) + sizeof(std::uint32_t)>;

void require_openssl(bool succeeded, const char* what) {
  if (succeeded) return;
  const char* reason = ::ERR_reason_error_string(::ERR_get_error());
  fail("OpenSSL {} cannot {}: {}", openssl_version(), what,
       reason != nullptr ? reason : "it failed");
}

// Null if this OpenSSL was built without it.
const EVP_CIPHER* algorithm_of(Cipher cipher) {
  // In a library context of our own, what Python or an openssl.cnf sets up changes nothing. It is
  // never freed, because our threads may still send while the process exits.
  static OSSL_LIB_CTX* const library = [] {
    ::OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    return ::OSSL_LIB_CTX_new();
  }();
  static const EVP_CIPHER* const aes = ::EVP_CIPHER_fetch(library, "AES-128-GCM", nullptr);
  static const EVP_CIPHER* const chacha = ::EVP_CIPHER_fetch(library, "ChaCha20-Poly1305", nullptr);
  static const EVP_CIPHER* const ocb = ::EVP_CIPHER_fetch(library, "AES-128-OCB", nullptr);
  return std::array{aes, chacha, ocb}.at(static_cast<std::size_t>(cipher));
}

unsigned char* octets(std::span<std::byte> bytes) {
  return reinterpret_cast<unsigned char*>(bytes.data());
}

// Returns the rest of `to`. OCB keeps a part of a block back, until more comes or it ends.
std::span<std::byte> transform(EVP_CIPHER_CTX* context, std::span<const std::byte> from,
                               std::span<std::byte> to) {
  constexpr std::size_t kMostAtOnce = std::size_t{1} << 30;
  for (std::size_t at = 0; at < from.size(); at += kMostAtOnce) {
    const auto* piece = reinterpret_cast<const unsigned char*>(&from[at]);
    const auto count = static_cast<int>(std::min(kMostAtOnce, from.size() - at));
    int size = 0;
    require_openssl(::EVP_CipherUpdate(context, octets(to), &size, piece, count) == 1,
                    "run a cipher");
    to = to.subspan(size);
  }
  return to;
}

std::int64_t thread_nanoseconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * std::int64_t{1'000'000'000} + time.tv_nsec;
}

std::atomic<std::int64_t> cipher_nanoseconds = 0;

// A thread's clock costs a system call, so one frame stands for several. Their number is prime, so
// as not to keep meeting the same frame of each message.
class CipherTimer {
 public:
  explicit CipherTimer(FramePlace place)
      : began_(place.sequence % kFrames == kFrames - 1 ? thread_nanoseconds() : -1) {}
  CipherTimer(const CipherTimer&) = delete;
  CipherTimer& operator=(const CipherTimer&) = delete;
  ~CipherTimer() {
    if (began_ >= 0) cipher_nanoseconds += kFrames * (thread_nanoseconds() - began_);
  }

 private:
  static constexpr int kFrames = 23;
  std::int64_t began_;
};

}  // namespace

// Each thread at work borrows one. They keep their expanded keys between frames.
class FrameCipher::Contexts {
 public:
  struct Context {
    std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> state{::EVP_CIPHER_CTX_new(),
                                                                     ::EVP_CIPHER_CTX_free};
    std::optional<std::uint64_t> epoch;  // of its key
    bool seals = false;                  // OCB sets a key up for one of the two
  };

  Contexts(Cipher cipher, const Digest& key) : algorithm_(algorithm_of(cipher)), key_(key) {
    require_openssl(algorithm_ != nullptr, "find a cipher");
    std::memcpy(mask_.data(), keyed_digest(bytes_of(key), "nonces").data(), mask_.size());
  }
  Contexts(const Contexts&) = delete;
  Contexts& operator=(const Contexts&) = delete;
  ~Contexts() { ::OPENSSL_cleanse(key_.data(), key_.size()); }

  Context borrow(FramePlace place, bool seals) {
    Context context = take_idle();
    const std::uint64_t epoch = place.sequence / kFramesForEachKey;
    const Nonce nonce = nonce_for(place);
    const bool keyed = context.epoch == epoch && context.seals == seals;
    Digest key = keyed ? Digest{} : keyed_digest(bytes_of(key_), fmt::format("key {}", epoch));
    const bool ready = context.state &&
                       ::EVP_CipherInit_ex2(
                           context.state.get(), context.epoch ? nullptr : algorithm_,
                           keyed ? nullptr : key.data(), nonce.data(), seals ? 1 : 0, nullptr) == 1;
    ::OPENSSL_cleanse(key.data(), key.size());
    require_openssl(ready, "start a cipher");
    context.epoch = epoch;
    context.seals = seals;
    return context;
  }

  void give_back(Context context) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(context));
  }

 private:
  Context take_idle() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return {};
    Context context = std::move(idle_.back());
    idle_.pop_back();
    return context;
  }

  // As in TLS 1.3, the mask keeps one guess at a key from being tried on many connections at once.
  Nonce nonce_for(FramePlace place) const {
    Nonce nonce{};
    std::memcpy(nonce.data(), &place.sequence, sizeof(place.sequence));
    std::memcpy(&nonce[sizeof(place.sequence)], &place.following, sizeof(place.following));
    for (std::size_t i = 0; i < nonce.size(); ++i) nonce[i] ^= mask_[i];
    return nonce;
  }

  const EVP_CIPHER* algorithm_;
  Digest key_;
  Nonce mask_{};
  std::mutex mutex_;
  std::vector<Context> idle_;
};

FrameCipher::FrameCipher(Cipher cipher, const Digest& key)
    : contexts_(std::make_unique<Contexts>(cipher, key)) {}

FrameCipher::~FrameCipher() = default;

void FrameCipher::seal(FramePlace place, std::span<const Part> parts,
                       std::span<std::byte> frame) const {
  const CipherTimer timer(place);
  Contexts::Context context = contexts_->borrow(place, true);
  EVP_CIPHER_CTX* state = context.state.get();
  std::size_t bytes = kTagBytes;
  for (const Part& part : parts) bytes += part.size();
  invariant(frame.size() == bytes, "a frame does not fit its parts");
  std::span<std::byte> rest = frame;
  for (const Part& part : parts) rest = transform(state, part, rest);
  unsigned char* tag = octets(frame.last(kTagBytes));
  int size = 0;
  require_openssl(::EVP_CipherFinal_ex(state, octets(rest), &size) == 1 &&
                      ::EVP_CIPHER_CTX_ctrl(state, EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag) == 1,
                  "make a tag");
  contexts_->give_back(std::move(context));
}

bool FrameCipher::open(FramePlace place, std::span<std::byte> frame) const {
  if (frame.size() < kTagBytes) return false;
  const CipherTimer timer(place);
  Contexts::Context context = contexts_->borrow(place, false);
  EVP_CIPHER_CTX* state = context.state.get();
  const auto rest = transform(state, frame.first(frame.size() - kTagBytes), frame);
  unsigned char* tag = octets(frame.last(kTagBytes));
  int size = 0;
  const bool whole = ::EVP_CIPHER_CTX_ctrl(state, EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag) == 1 &&
                     ::EVP_CipherFinal_ex(state, octets(rest), &size) == 1;
  contexts_->give_back(std::move(context));
  return whole;
}

Cipher preferred_cipher() {
#if defined(__x86_64__)
  const bool has_aes = __builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul");
#elif defined(__aarch64__)
  const auto features = ::getauxval(AT_HWCAP);
  const bool has_aes = (features & HWCAP_AES) != 0 && (features & HWCAP_PMULL) != 0;
#else
  const bool has_aes = false;
#endif
  return has_aes ? Cipher::kAesGcm : Cipher::kChaChaPoly;
}

Cipher connection_cipher() {
  const bool gcm_is_slow = preferred_cipher() == Cipher::kAesGcm && openssl_is_outdated();
  return gcm_is_slow && algorithm_of(Cipher::kAesOcb) != nullptr ? Cipher::kAesOcb
                                                                 : preferred_cipher();
}

std::string openssl_version() { return ::OpenSSL_version(OPENSSL_VERSION_STRING); }

bool openssl_is_outdated() {
#if defined(__x86_64__)
  // 3.1 brought AES-GCM on 512-bit vectors.
  return ::OPENSSL_version_major() == 3 && ::OPENSSL_version_minor() == 0 &&
         __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq");
#else
  return false;
#endif
}

Seconds encryption_time() { return std::chrono::nanoseconds(cipher_nanoseconds.load()); }

}  // namespace paceline
