#include "launcher/doctor/link_probe.h"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "common/base/error.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

// What the caller wants of the other end. It follows the token, and is sent back to confirm it.
enum class Service : char { kEcho = 'e', kSink = 'k', kSource = 's' };

constexpr std::size_t kBlockBytes = std::size_t{256} << 10;
constexpr int kMostServed = 256;

void limit_waits(const FileDescriptor& socket, Seconds timeout) {
  const timeval limit{static_cast<time_t>(timeout.count()),
                      static_cast<suseconds_t>(std::fmod(timeout.count(), 1) * 1e6)};
  const int on = 1;
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    ::setsockopt(socket.get(), SOL_SOCKET, option, &limit, sizeof(limit));
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

bool put(const FileDescriptor& socket, std::string_view bytes) {
  return ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

bool get(const FileDescriptor& socket, std::string& bytes) {
  return ::recv(socket.get(), bytes.data(), bytes.size(), MSG_WAITALL) == std::ssize(bytes);
}

Digest proof_of(const std::string& token) { return keyed_digest(token, "doctor"); }

void answer(const FileDescriptor& caller, const LinkProbe& probe) {
  limit_waits(caller, probe.timeout);
  std::string proof(Digest().size(), 0);
  std::string request(1, 0);
  if (!get(caller, proof) || !same_digest(proof_of(probe.token), proof) || !get(caller, request) ||
      !put(caller, request))
    return;
  const auto service = static_cast<Service>(request.front());
  std::string block = random_bytes(service == Service::kEcho ? 1 : kBlockBytes);
  while (service == Service::kEcho && get(caller, block) && put(caller, block)) continue;
  while (service == Service::kSink && ::recv(caller.get(), block.data(), block.size(), 0) > 0)
    continue;
  while (service == Service::kSource &&
         ::send(caller.get(), block.data(), block.size(), MSG_NOSIGNAL) > 0)
    continue;
}

FileDescriptor call(const Endpoint& peer, Service service, const LinkProbe& probe) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(peer.host.c_str(), std::to_string(peer.port).c_str(), &hints, &found) != 0)
    fail("that is no address");
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  FileDescriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!socket) fail_errno("cannot create a socket");
  limit_waits(socket, probe.timeout);
  if (::connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0) {
    if (errno == EINPROGRESS) fail("no answer within {:g} s", probe.timeout.count());
    throw Error(std::generic_category().message(errno));
  }
  const Digest proof = proof_of(probe.token);
  const std::string request(1, static_cast<char>(service));
  std::string reply(1, 0);
  if (!put(socket, std::string(bytes_of(proof)) + request) || !get(socket, reply) ||
      reply != request)
    fail("something else answers there, or the connection is cut");
  return socket;
}

// What has been sent counts only once the peer has acknowledged it.
double stream(const FileDescriptor& socket, bool sends, Time begin, Time end) {
  std::string block = random_bytes(kBlockBytes);
  double moved = 0;
  const auto move_until = [&](Time limit) {
    while (Clock::now() < limit) {
      pollfd ready{socket.get(), static_cast<short>(sends ? POLLOUT : POLLIN), 0};
      ::poll(&ready, 1, 5);
      const ssize_t size =
          sends ? ::send(socket.get(), block.data(), block.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                : ::recv(socket.get(), block.data(), block.size(), MSG_DONTWAIT);
      if (size == 0 || (size < 0 && errno != EAGAIN)) fail("the connection broke under load");
      moved += static_cast<double>(std::max<ssize_t>(size, 0));
    }
    int queued = 0;
    ::ioctl(socket.get(), sends ? SIOCOUTQ : SIOCINQ, &queued);
    return std::pair(sends ? moved - queued : moved + queued, Clock::now());
  };
  const auto [before, first] = move_until(begin);
  const auto [after, last] = move_until(end);
  // Whatever is still queued would weigh on the next measurement.
  const linger at_once{.l_onoff = 1};
  ::setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
  return (after - before) / std::max(last - first, end - begin).count();
}

}  // namespace

void LinkProbe::serve(std::span<const FileDescriptor> listeners) const {
  std::vector<pollfd> ports;
  for (const FileDescriptor& listener : listeners) ports.push_back({listener.get(), POLLIN, 0});
  for (std::atomic<int> served = 0;;) {
    ::poll(ports.data(), ports.size(), -1);
    for (const pollfd& port : ports) {
      FileDescriptor caller(::accept4(port.fd, nullptr, nullptr, SOCK_CLOEXEC));
      if (!caller || served >= kMostServed) continue;
      ++served;
      std::thread([this, &served, caller = std::move(caller)] {
        answer(caller, *this);
        --served;
      }).detach();
    }
  }
}

Seconds LinkProbe::round_trip(const Endpoint& peer) const {
  constexpr int kTrips = 8;
  const FileDescriptor socket = call(peer, Service::kEcho, *this);
  Seconds shortest = Seconds::max();
  std::string byte(1, 0);
  for (int trip = 0; trip < kTrips; ++trip) {
    const Time start = Clock::now();
    if (!put(socket, byte) || !get(socket, byte)) fail("the connection broke");
    shortest = std::min(shortest, Clock::now() - start);
  }
  return shortest;
}

double LinkProbe::rate(Direction direction, std::span<const Endpoint> peers, Seconds length) const {
  const bool sends = direction == Direction::kSend;
  std::vector<FileDescriptor> sockets;
  for (const Endpoint& peer : peers)
    sockets.push_back(call(peer, sends ? Service::kSink : Service::kSource, *this));
  const Time begin = Clock::now() + length / 2;
  std::vector<std::future<double>> streams;
  for (const FileDescriptor& socket : sockets) {
    streams.push_back(
        std::async(std::launch::async, stream, std::cref(socket), sends, begin, begin + length));
  }
  double sum = 0;
  for (std::future<double>& one : streams) sum += one.get();
  return sum;
}

}  // namespace paceline
