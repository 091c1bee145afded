#include "common/program/secret.h"

#include <sodium.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "common/base/error.h"
#include "common/files/small_file.h"
#include "common/program/console.h"

namespace paceline {
namespace {

constexpr std::size_t kLongestSecret = 4096;
constexpr std::size_t kShortestSafeSecret = 20;
constexpr const char* kRecipe = "(umask 077; head -c 32 /dev/urandom | base64 > FILE)";

void start_sodium() {
  static const bool started = ::sodium_init() >= 0;
  if (!started) fail("cannot start libsodium");
}

const unsigned char* input(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

unsigned char* output(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

std::string without_space(std::string text) {
  constexpr const char* kSpace = " \t\r\n";
  text.erase(text.find_last_not_of(kSpace) + 1);
  text.erase(0, text.find_first_not_of(kSpace));
  return text;
}

void warn_if_guessable(std::string_view secret, std::string_view source) {
  if (secret.empty() || secret.size() >= kShortestSafeSecret) return;
  warn(
      fmt::format("the secret in {} is short enough to guess. Make one with: {}", source, kRecipe));
}

// A program may also set the variable for itself, after it has been loaded.
std::string take_secret_variable() {
  static std::mutex mutex;
  static std::string secret;
  const std::lock_guard lock(mutex);
  if (const char* text = std::getenv(kSecretVariable)) {
    secret = without_space(text);
    ::unsetenv(kSecretVariable);
  }
  return secret;
}

[[gnu::constructor]] void hide_secret_from_children() { take_secret_variable(); }

}  // namespace

std::string random_bytes(std::size_t count) {
  start_sodium();
  std::string bytes(count, '\0');
  ::randombytes_buf(bytes.data(), count);
  return bytes;
}

std::string make_secret() { return to_base64(random_bytes(32)); }

std::string read_secret_variable() {
  std::string secret = take_secret_variable();
  warn_if_guessable(secret, kSecretVariable);
  return secret;
}

void exec_with_secret(const std::filesystem::path& program, char** arguments) {
  const std::string secret = take_secret_variable();
  if (!secret.empty()) ::setenv(kSecretVariable, secret.c_str(), 1);
  ::execv(program.c_str(), arguments);
  take_secret_variable();
}

std::string read_secret_file(const std::filesystem::path& path) {
  if (path.string().starts_with("/proc/") && !std::filesystem::exists(path)) {
    fail(
        "the secret is gone with the script that took {} from the environment: that has ended, or "
        "is on another host.\n  Give it a file in {} instead.",
        kSecretVariable, kSecretFileVariable);
  }
  const std::string text = without_space(read_small_file(path, kLongestSecret, "the secret file"));
  if (text.empty()) fail("the secret file {} is empty. Make one with: {}", path.string(), kRecipe);
  warn_if_guessable(text, path.string());
  if (struct stat status{}; ::stat(path.c_str(), &status) == 0 && (status.st_mode & S_IROTH) != 0) {
    warn(fmt::format("every user can read the secret in {}. Use chmod 600.", path.string()));
  }
  // It may have to pass through the environment, which cannot hold a zero.
  return text.find('\0') == std::string::npos ? text : to_base64(text);
}

Digest keyed_digest(std::string_view secret, std::string_view message) {
  start_sodium();
  crypto_auth_hmacsha256_state state;
  Digest digest{};
  ::crypto_auth_hmacsha256_init(&state, input(secret), secret.size());
  ::crypto_auth_hmacsha256_update(&state, input(message), message.size());
  ::crypto_auth_hmacsha256_final(&state, digest.data());
  return digest;
}

bool same_digest(const Digest& digest, std::string_view other) {
  return other.size() == digest.size() &&
         ::sodium_memcmp(digest.data(), other.data(), digest.size()) == 0;
}

KeyPair KeyPair::random() {
  start_sodium();
  KeyPair keys;
  ::crypto_box_keypair(keys.public_key.data(), keys.private_key.data());
  return keys;
}

std::optional<Digest> KeyPair::agree_with(const Digest& other) const {
  Digest shared{};
  if (::crypto_scalarmult(shared.data(), private_key.data(), other.data()) != 0)
    return std::nullopt;
  return shared;
}

std::string seal(std::string_view text, std::string_view public_key) {
  start_sodium();
  std::string box(text.size() + crypto_box_SEALBYTES, '\0');
  if (public_key.size() != crypto_box_PUBLICKEYBYTES ||
      ::crypto_box_seal(output(box), input(text), text.size(), input(public_key)) != 0) {
    fail("cannot encrypt with a malformed key");
  }
  return box;
}

std::optional<std::string> unseal(std::string_view box, const KeyPair& keys) {
  if (box.size() < crypto_box_SEALBYTES) return std::nullopt;
  std::string text(box.size() - crypto_box_SEALBYTES, '\0');
  if (::crypto_box_seal_open(output(text), input(box), box.size(), keys.public_key.data(),
                             keys.private_key.data()) != 0) {
    return std::nullopt;
  }
  return text;
}

std::string to_base64(std::string_view bytes) {
  std::string text(::sodium_base64_encoded_len(bytes.size(), sodium_base64_VARIANT_ORIGINAL), '\0');
  ::sodium_bin2base64(text.data(), text.size(), input(bytes), bytes.size(),
                      sodium_base64_VARIANT_ORIGINAL);
  text.pop_back();
  return text;
}

std::optional<std::string> from_base64(std::string_view text) {
  std::string bytes(text.size(), '\0');
  std::size_t size = 0;
  if (!text.empty() &&
      ::sodium_base642bin(output(bytes), bytes.size(), text.data(), text.size(), "\r", &size,
                          nullptr, sodium_base64_VARIANT_ORIGINAL) != 0) {
    return std::nullopt;
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace paceline
