#pragma once

// TCP addresses and listeners. Failures throw Error with the address and the system's reason.

#include <cstdint>
#include <string>

#include "common/base/file_descriptor.h"

namespace paceline {

struct Endpoint {
  std::string host;
  std::uint16_t port = 0;

  // "host:port", with an IPv6 address in brackets.
  std::string text() const;
};

// Whether a numeric address leads back to the machine that uses it.
inline bool is_loopback_address(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("::ffff:127.") || address == "::1";
}

// The same place with a numeric host, IPv4 if it has one.
Endpoint resolve(const Endpoint& endpoint);

bool is_loopback(const Endpoint& endpoint);

// The numeric address from which this machine would reach `peer`. Sends nothing.
std::string local_address_towards(const Endpoint& peer);

// Port 0 takes any free one.
FileDescriptor listen_on(const Endpoint& endpoint);

// On the first free port from the endpoint's up to `last_port`.
FileDescriptor listen_within(const Endpoint& endpoint, std::uint16_t last_port);

// Sends a SYN, and withholds the handshake's last step for a moment, so that a listener notices
// nothing if the socket is closed at once. ICMP errors go to its error queue. Without a socket,
// errno tells why.
FileDescriptor begin_half_open(const Endpoint& endpoint);

Endpoint bound_endpoint(const FileDescriptor& socket);

// Zero if the socket has closed, or has no port.
std::uint16_t bound_port(int socket);

// The address at the other end of a connection, or "" if it has closed.
std::string peer_address(int socket);

// Whether a connection is open, and its ends are on two hosts.
bool leaves_host(int socket);

// If a connection stays on this host: its two ends and the network that they are in, in words that
// are the same at both. A tunnel or a proxy makes two connections, with two names. Otherwise "".
std::string name_of_local_connection(int socket);

// Listening beyond loopback needs a secret, or the user's consent to do without. Throws UsageError
// unless it is `allowed` in one of those ways.
void require_consent_to_listen(const Endpoint& endpoint, bool allowed);

// Keeps unsent data out of the kernel's first-in first-out queue. Connections accepted from a
// listener inherit it.
void keep_queues_short(int socket);

std::string host_name();

}  // namespace paceline
