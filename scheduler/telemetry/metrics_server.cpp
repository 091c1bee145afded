#include "scheduler/telemetry/metrics_server.h"

#include <sys/socket.h>

#include <array>
#include <csignal>
#include <utility>
#include <vector>

namespace paceline::report {
namespace {

constexpr Seconds kTick{0.25};

std::string response(std::string_view status, std::string_view body, bool head_only = false) {
  return fmt::format(
      "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
      "Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
      status, body.size(), head_only ? "" : body);
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

MetricsServer::MetricsServer(const Endpoint& endpoint, std::function<std::string()> page,
                             Seconds timeout)
    : listener_(listen_on(endpoint)), page_(std::move(page)), timeout_(timeout) {
  // The program's signals must never be delivered here, whenever it comes to block them itself.
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error& error) {
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    fail("cannot start a thread: {}", error.what());
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

MetricsServer::~MetricsServer() {
  stop_.signal();
  thread_.join();
}

void MetricsServer::serve() {
  for (std::vector<pollfd> items;;) {
    items = {{stop_.fd(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Client& client : clients_) {
      const short events = client.sent < client.answer.size() ? POLLOUT : POLLIN;
      items.push_back({client.socket.get(), events, 0});
    }
    ::poll(items.data(), items.size(),
           clients_.empty() ? -1 : static_cast<int>(kTick.count() * 1000));
    if (items[0].revents != 0) return;
    auto item = items.begin() + 2;
    for (auto client = clients_.begin(); client != clients_.end(); ++item) {
      const bool open = item->revents == 0 || advance(*client);
      const bool late = Clock::now() - client->arrival > timeout_;
      client = open && !late ? std::next(client) : clients_.erase(client);
    }
    if (items[1].revents != 0) admit();
  }
}

// One at a time, so that a client which has asked is heard before later ones can displace it.
void MetricsServer::admit() {
  FileDescriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    // Short of descriptors, the listener stays readable.
    if (!would_block() && errno != ECONNABORTED) wait_readable(kTick, {stop_.fd()});
    return;
  }
  if (clients_.size() == kMostClients) clients_.pop_front();
  clients_.push_back({.socket = std::move(socket), .arrival = Clock::now()});
}

bool MetricsServer::advance(Client& client) {
  const int socket = client.socket.get();
  if (client.sent < client.answer.size()) {
    const ssize_t count = ::send(socket, client.answer.data() + client.sent,
                                 client.answer.size() - client.sent, MSG_NOSIGNAL);
    if (count < 0) return would_block();
    client.sent += static_cast<std::size_t>(count);
    // Closing with input unread would reset the connection, and could lose the answer.
    if (client.sent == client.answer.size()) ::shutdown(socket, SHUT_WR);
    return true;
  }
  std::array<char, 4096> buffer{};
  const ssize_t count = ::recv(socket, buffer.data(), buffer.size(), 0);
  if (count <= 0) return count < 0 && would_block();
  try {
    client.request.append(buffer.data(), static_cast<std::size_t>(count));
    const std::string& request = client.request;
    if (!client.answer.empty()) return request.size() <= 8 * kLongestRequest;
    if (request.size() > kLongestRequest) {
      client.answer = response("431 Request Header Fields Too Large", "The request is too long.\n");
    } else if (request.find("\n\r\n") != std::string::npos ||
               request.find("\n\n") != std::string::npos) {
      client.answer = answer(request);
    }
  } catch (const std::bad_alloc&) {
    return false;
  }
  return true;
}

std::string MetricsServer::answer(std::string_view request) const {
  const std::string_view line = request.substr(0, request.find('\n'));
  const std::size_t first = line.find(' ');
  const std::size_t last = line.rfind(' ');
  if (first == last || !line.substr(last + 1).starts_with("HTTP/1.")) {
    return response("400 Bad Request", "This is not an HTTP request.\n");
  }
  const std::string_view method = line.substr(0, first);
  const std::string_view target = line.substr(first + 1, last - first - 1);
  const bool head = method == "HEAD";
  if (method != "GET" && !head) return response("405 Method Not Allowed", "Use GET.\n");
  if (target.substr(0, target.find('?')) != "/metrics") {
    return response("404 Not Found", "Paceline's metrics are at /metrics.\n", head);
  }
  return response("200 OK", page_(), head);
}

}  // namespace paceline::report
