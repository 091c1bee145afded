#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <optional>
#include <string>

namespace paceline {

struct UnixAddress {
  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size = sizeof(address);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&address); }
};

// Such a name is no file, and is found only from the same host and network namespace.
inline UnixAddress abstract_address(const std::string& name) {
  UnixAddress result;
  const std::size_t size =
      name.copy(&result.address.sun_path[1], sizeof(sockaddr_un::sun_path) - 1);
  result.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + size);
  return result;
}

// As whom the other end of a connection runs.
inline std::optional<uid_t> peer_user(int connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (::getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return peer.uid;
}

}  // namespace paceline
