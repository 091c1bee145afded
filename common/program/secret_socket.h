#pragma once

// How a worker gets its job's secret. A variable would reach every wrapper and child of the worker,
// and with them the logs. An abstract socket also serves a container that hides the host's files
// and processes, and leaves nothing behind.

#include <string>
#include <thread>

#include "common/base/file_descriptor.h"

namespace paceline {

// Holds the socket's name, which is no secret.
inline constexpr const char* kSecretSocketVariable = "PACELINE_SECRET_SOCKET";

// While it lives, a thread of its own gives the secret to whoever runs as this user or as root.
class SecretSocket {
 public:
  // Throws Error.
  explicit SecretSocket(std::string secret);
  SecretSocket(const SecretSocket&) = delete;
  SecretSocket& operator=(const SecretSocket&) = delete;
  ~SecretSocket();

  const std::string& name() const { return name_; }

 private:
  void serve(const std::string& secret) const;

  std::string name_;
  FileDescriptor listener_;
  std::thread thread_;
};

// Empty if that socket is out of reach, or refuses.
std::string fetch_secret(const std::string& socket_name);

}  // namespace paceline
