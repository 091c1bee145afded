#include "common/net/endpoint.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <climits>
#include <cstring>
#include <memory>
#include <set>
#include <string_view>

#include "common/base/error.h"
#include "common/net/interfaces.h"

namespace paceline {
namespace {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

SocketAddress look_up(const Endpoint& endpoint) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status =
      ::getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found);
  if (status != 0) fail("cannot resolve '{}': {}", endpoint.host, ::gai_strerror(status));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  const addrinfo* best = found;
  for (const addrinfo* next = found; next != nullptr; next = next->ai_next) {
    if (best->ai_family != AF_INET && next->ai_family == AF_INET) best = next;
  }
  SocketAddress address;
  address.size = best->ai_addrlen;
  std::memcpy(&address.storage, best->ai_addr, best->ai_addrlen);
  return address;
}

Endpoint numeric(SocketAddress address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int status = ::getnameinfo(address.get(), address.size, host.data(), host.size(),
                                   port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  if (status != 0) fail("cannot read a socket's address: {}", ::gai_strerror(status));
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

}  // namespace

std::string Endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Endpoint resolve(const Endpoint& endpoint) { return numeric(look_up(endpoint)); }

bool is_loopback(const Endpoint& endpoint) { return is_loopback_address(resolve(endpoint).host); }

std::string local_address_towards(const Endpoint& peer) {
  SocketAddress address = look_up(peer);
  const FileDescriptor probe(::socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe || ::connect(probe.get(), address.get(), address.size) != 0) {
    fail_errno("no route to {}", peer.text());
  }
  return bound_endpoint(probe).host;
}

FileDescriptor listen_on(const Endpoint& endpoint) {
  return listen_within(endpoint, endpoint.port);
}

FileDescriptor listen_within(const Endpoint& endpoint, std::uint16_t last_port) {
  for (Endpoint place = endpoint;; ++place.port) {
    SocketAddress address = look_up(place);
    FileDescriptor listener(
        ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    const int on = 1;
    if (listener && ::setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == 0 &&
        ::bind(listener.get(), address.get(), address.size) == 0 &&
        ::listen(listener.get(), SOMAXCONN) == 0) {
      return listener;
    }
    if (const int reason = errno; reason != EADDRINUSE || place.port >= last_port) {
      fail("cannot listen on {}{}: {} (errno {})", endpoint.text(),
           last_port > endpoint.port ? fmt::format("-{}", last_port) : "",
           std::generic_category().message(reason), reason);
    }
  }
}

FileDescriptor begin_half_open(const Endpoint& endpoint) {
  SocketAddress address = look_up(endpoint);
  FileDescriptor socket(
      ::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) return {};
  const int off = 0;
  const linger by_reset{.l_onoff = 1, .l_linger = 0};
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_IP, IP_RECVERR, &on, sizeof(on));
  ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_RECVERR, &on, sizeof(on));
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_QUICKACK, &off, sizeof(off));
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &by_reset, sizeof(by_reset));
  if (::connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    const int reason = errno;
    socket = {};
    errno = reason;
  }
  return socket;
}

std::uint16_t bound_port(int socket) {
  SocketAddress address;
  const bool known = ::getsockname(socket, address.get(), &address.size) == 0;
  const int family = address.storage.ss_family;
  return known && (family == AF_INET || family == AF_INET6) ? numeric(address).port : 0;
}

std::string peer_address(int socket) {
  SocketAddress address;
  const bool known = ::getpeername(socket, address.get(), &address.size) == 0;
  const int family = address.storage.ss_family;
  return known && (family == AF_INET || family == AF_INET6) ? numeric(address).host : "";
}

bool leaves_host(int socket) {
  const std::string peer = peer_address(socket);
  SocketAddress own;
  return !peer.empty() && !is_loopback_address(peer) &&
         ::getsockname(socket, own.get(), &own.size) == 0 && numeric(own).host != peer;
}

std::string name_of_local_connection(int socket) {
  std::array<SocketAddress, 2> ends;
  if (leaves_host(socket) || ::getsockname(socket, ends[0].get(), &ends[0].size) != 0 ||
      ::getpeername(socket, ends[1].get(), &ends[1].size) != 0) {
    return "";
  }
  std::set<std::string> words;
  for (const SocketAddress& end : ends) {
    if (end.storage.ss_family != AF_INET && end.storage.ss_family != AF_INET6) return "";
    Endpoint endpoint = numeric(end);
    // An IPv6 listener sees IPv4 addresses so.
    constexpr std::string_view kMapped = "::ffff:";
    if (endpoint.host.starts_with(kMapped)) endpoint.host.erase(0, kMapped.size());
    words.insert(endpoint.text());
  }
  return fmt::format("{} {} {}", *words.begin(), *words.rbegin(), loopback_identity());
}

Endpoint bound_endpoint(const FileDescriptor& socket) {
  SocketAddress address;
  if (::getsockname(socket.get(), address.get(), &address.size) != 0) {
    fail_errno("cannot read the address of descriptor {}", socket.get());
  }
  return numeric(address);
}

void require_consent_to_listen(const Endpoint& endpoint, bool allowed) {
  if (allowed || is_loopback(endpoint)) return;
  fail<UsageError>(
      "refusing to listen on {}: anyone who can reach it could read or change the job.\n"
      "  Give every member the same --secret-file, or on a network that you trust, pass --no-auth.",
      endpoint.host);
}

void keep_queues_short(int socket) {
  const int bytes = 32 << 10;
  // Failure costs only some priority, and the connection may already have closed.
  ::setsockopt(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof(bytes));
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown host";
}

}  // namespace paceline
