#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/base/clock.h"
#include "common/net/endpoint.h"

namespace paceline::report {

// Answers `GET /metrics` over HTTP, on a thread of its own, which never waits for one client. It
// closes each connection after one answer.
class MetricsServer {
 public:
  // One more connection ends the oldest.
  static constexpr std::size_t kMostClients = 32;
  static constexpr std::size_t kLongestRequest = 8192;

  // `page` is called on that thread. A client has `timeout` to ask and to take its answer. Throws
  // Error if it cannot listen.
  MetricsServer(const Endpoint& endpoint, std::function<std::string()> page,
                Seconds timeout = Seconds(10));
  ~MetricsServer();

  const Endpoint& endpoint() const { return endpoint_; }

 private:
  struct Loop;
  Endpoint endpoint_;
  std::unique_ptr<Loop> loop_;
};

}  // namespace paceline::report
