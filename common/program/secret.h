#pragma once

// A job's secret, and what is derived from it, through libsodium.

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace paceline {

// For users, and for those of our own programs that start no others. A worker of the launcher's
// gets the secret through a SecretSocket.
inline constexpr const char* kSecretVariable = "PACELINE_SECRET";
inline constexpr const char* kSecretFileVariable = "PACELINE_SECRET_FILE";

using Digest = std::array<std::uint8_t, 32>;

// 256 random bits, as text.
std::string make_secret();

// The file's bytes, without the white space around them. Warns if others can read it or could guess
// it. Throws Error if it is empty or over 4 KiB.
std::string read_secret_file(const std::filesystem::path& path);

// The text of kSecretVariable, without the white space around it, or "". The variable leaves the
// environment as the program is loaded, so that no child process gets it. Warns as above.
std::string read_secret_variable();

// Replaces this process as execv does, and hands the new program kSecretVariable again.
void exec_with_secret(const std::filesystem::path& program, char** arguments);

// Only somebody who has `secret` can work it out, and it gives nothing away.
Digest keyed_digest(std::string_view secret, std::string_view message);

// Takes the same time wherever they differ.
bool same_digest(const Digest& digest, std::string_view other);

std::string random_bytes(std::size_t count);

// For Curve25519.
struct KeyPair {
  Digest public_key{};
  Digest private_key{};

  static KeyPair random();

  // What the owner of `other` gets from our public key, and nobody else can work out. Nothing if
  // `other` is no sound public key.
  std::optional<Digest> agree_with(const Digest& other) const;
};

// Encrypts so that only the owner of `public_key` can read. Throws Error if that is no key.
std::string seal(std::string_view text, std::string_view public_key);

// Nothing if `box` is damaged, or was sealed for somebody else.
std::optional<std::string> unseal(std::string_view box, const KeyPair& keys);

std::string to_base64(std::string_view bytes);
std::optional<std::string> from_base64(std::string_view text);

inline std::string_view bytes_of(const Digest& digest) {
  return {reinterpret_cast<const char*>(digest.data()), digest.size()};
}

}  // namespace paceline
