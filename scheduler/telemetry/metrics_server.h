#pragma once

#include <functional>
#include <list>
#include <string>
#include <thread>

#include "common/base/clock.h"
#include "common/base/wakeup.h"
#include "common/net/endpoint.h"

namespace paceline::report {

// Answers `GET /metrics` over HTTP, on a thread of its own, which never waits for one client. It
// reads only a request's first line, and closes each connection after one answer.
class MetricsServer {
 public:
  // One more connection ends the oldest.
  static constexpr std::size_t kMostClients = 32;
  static constexpr std::size_t kLongestRequest = 8192;

  // `page` is called on that thread. A client has `timeout` to ask and to take its answer. Throws
  // Error if it cannot listen.
  MetricsServer(const Endpoint& endpoint, std::function<std::string()> page,
                Seconds timeout = Seconds(10));
  MetricsServer(const MetricsServer&) = delete;
  MetricsServer& operator=(const MetricsServer&) = delete;
  ~MetricsServer();

  Endpoint endpoint() const { return bound_endpoint(listener_); }

 private:
  struct Client {
    FileDescriptor socket;
    Time arrival;
    std::string request;
    std::string answer;  // empty until the request is whole
    std::size_t sent = 0;
  };

  void serve();
  void admit();
  // Returns whether the connection stays open.
  bool advance(Client& client);
  std::string answer(std::string_view request) const;

  FileDescriptor listener_;
  std::function<std::string()> page_;
  Seconds timeout_;
  std::list<Client> clients_;  // oldest first
  Wakeup stop_;
  std::thread thread_;
};

}  // namespace paceline::report
