#pragma once

#include <thread>
#include <variant>
#include <vector>

#include "common/base/wakeup.h"
#include "common/net/channel.h"

namespace paceline {

// Keeps members waiting while the scheduler reads a checkpoint, however long that takes. It answers
// them on a thread of its own, and has the channel to itself for as long as it lives.
class StartupHeartbeats {
 public:
  // What came meanwhile, in order, without heartbeats.
  using Backlog = std::vector<std::variant<Delivery, LinkEvent>>;

  // `timeout` is the job's. `backlog` may be read once this has gone.
  StartupHeartbeats(Channel& channel, Seconds timeout, Backlog& backlog);
  StartupHeartbeats(const StartupHeartbeats&) = delete;
  StartupHeartbeats& operator=(const StartupHeartbeats&) = delete;
  ~StartupHeartbeats();

 private:
  Wakeup closing_;
  std::jthread thread_;
};

}  // namespace paceline
