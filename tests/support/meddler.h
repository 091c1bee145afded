#pragma once

// A proxy for tests, which passes ZeroMQ's frames on and may change them.

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "common/net/endpoint.h"

namespace paceline::test {

// One direction of one connection.
struct MeddledStream {
  int connection = 0;  // from 0
  bool inward = true;  // towards the listener
  int frames = 0;      // before this one; ZeroMQ's greeting, which passes as it is, is none
  std::string kept;    // for the meddler's own use
};

// Returns what to pass on in place of a frame, which comes with its flags and length. It is called
// for one frame at a time.
using Meddle = std::function<std::string(MeddledStream& stream, std::string frame)>;

// To an IPv4 address, with `socket` or else a new one. Nothing if it is refused.
inline FileDescriptor connect_to(const Endpoint& endpoint, FileDescriptor socket = {}) {
  if (!socket) socket = FileDescriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{AF_INET, htons(endpoint.port)};
  ::inet_pton(AF_INET, endpoint.host.c_str(), &address.sin_addr);
  if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0)
    return {};
  return socket;
}

class Meddler {
 public:
  // On loopback.
  explicit Meddler(const Endpoint& target, Meddle meddle = {})
      : Meddler(
            listen_on({"127.0.0.1", 0}), [target] { return connect_to(target); },
            std::move(meddle)) {}

  Meddler(FileDescriptor listener, std::function<FileDescriptor()> dial, Meddle meddle)
      : listener_(std::move(listener)), dial_(std::move(dial)), meddle_(std::move(meddle)) {
    ::fcntl(listener_.get(), F_SETFL, 0);
    acceptor_ = std::thread([this] { accept_all(); });
  }
  Meddler(const Meddler&) = delete;
  Meddler& operator=(const Meddler&) = delete;
  ~Meddler() {
    ::shutdown(listener_.get(), SHUT_RDWR);
    acceptor_.join();
    for (const Connection& connection : connections_) connection.close();
  }

  Endpoint endpoint() const { return bound_endpoint(listener_); }

 private:
  struct Connection {
    void close() const {
      for (const FileDescriptor& end : ends) ::shutdown(end.get(), SHUT_RDWR);
    }

    std::array<FileDescriptor, 2> ends;
    std::array<std::jthread, 2> threads;
  };

  void accept_all() {
    for (int count = 0;; ++count) {
      FileDescriptor caller(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
      if (!caller && (errno == EINTR || errno == ECONNABORTED)) continue;
      if (!caller) return;
      Connection& connection = connections_.emplace_back();
      connection.ends = {std::move(caller), dial_()};
      for (const int from : {0, 1}) {
        connection.threads[from] = std::jthread([this, &connection, from, count] {
          pass_on(connection.ends[from].get(), connection.ends[1 - from].get(), {count, from == 0});
          connection.close();
        });
      }
    }
  }

  static bool read_more(int socket, std::string& bytes, std::size_t count) {
    bytes.resize(bytes.size() + count);
    return count == 0 ||
           std::cmp_equal(::recv(socket, &bytes[bytes.size() - count], count, MSG_WAITALL), count);
  }

  static bool write_all(int socket, const std::string& bytes) {
    return std::cmp_equal(::send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes.size());
  }

  void pass_on(int from, int to, MeddledStream stream) {
    const int on = 1;
    ::setsockopt(to, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    // Each end waits for one piece of the other's greeting before it sends the next.
    for (const std::size_t piece : {10, 1, 53}) {
      std::string bytes;
      if (!read_more(from, bytes, piece) || !write_all(to, bytes)) return;
    }
    for (;; ++stream.frames) {
      std::string frame;
      if (!read_more(from, frame, 1) || !read_more(from, frame, (frame[0] & 2) != 0 ? 8 : 1))
        return;
      std::size_t size = 0;
      for (const char byte : frame.substr(1)) size = size << 8 | static_cast<unsigned char>(byte);
      if (!read_more(from, frame, size)) return;
      if (meddle_) {
        const std::lock_guard lock(mutex_);
        frame = meddle_(stream, std::move(frame));
      }
      if (!write_all(to, frame)) return;
    }
  }

  FileDescriptor listener_;
  std::function<FileDescriptor()> dial_;
  Meddle meddle_;
  std::mutex mutex_;
  std::list<Connection> connections_;
  std::thread acceptor_;
};

enum class Harm : std::uint8_t { kFlip, kCut, kDrop, kReplay, kSwap };

// Harms about one frame in `odds` after the handshakes, once on a connection, `most` times in all.
inline Meddle harm_at_random(std::vector<Harm> harms, int odds, int most, std::atomic<int>& done) {
  constexpr int kHandshakeFrames = 5;
  return [=, &done, random = Random(5), harmed = -1](MeddledStream& stream,
                                                     std::string frame) mutable {
    if (!stream.kept.empty()) return frame + std::exchange(stream.kept, {});
    if (stream.frames < kHandshakeFrames || stream.connection <= harmed || done == most ||
        random.below(odds) != 0) {
      return frame;
    }
    harmed = stream.connection;
    // Flags and lengths have tests of their own.
    const std::size_t at = 9 + random.below(frame.size() - 9);
    switch (harms[done++ % harms.size()]) {
      case Harm::kFlip:
        frame[at] = static_cast<char>(frame[at] ^ (1 << random.below(8)));
        return frame;
      case Harm::kCut:
        return frame.erase(at, 1 + random.below(100));
      case Harm::kDrop:
        break;
      case Harm::kReplay:
        return frame + frame;
      case Harm::kSwap:
        stream.kept = frame;
        break;
    }
    return std::string();
  };
}

}  // namespace paceline::test
