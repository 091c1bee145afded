#include "scheduler/startup_heartbeats.h"

#include <utility>

#include "common/base/error.h"
#include "common/base/wakeup.h"
#include "common/program/console.h"
#include "common/program/member_config.h"
#include "proto/control.pb.h"

namespace paceline {
namespace {

// Room for every member to come and go a few times. Whatever comes later waits in the channel.
constexpr std::size_t kLongestBacklog = std::size_t{8} * (kMaxWorkers + kMaxServers);

void attend(Channel& channel, const std::string& heartbeat, Backlog& backlog) {
  while (auto delivery = channel.receive()) {
    wire::ToScheduler message;
    const bool parsed = message.ParseFromString(delivery->header);
    if (parsed && (message.has_join() || message.has_heartbeat()))
      channel.send(delivery->peer, heartbeat);
    if (!message.has_heartbeat()) backlog.emplace_back(std::move(*delivery));
  }
  for (LinkEvent& event : channel.take_events()) backlog.emplace_back(std::move(event));
}

}  // namespace

std::jthread send_startup_heartbeats(Channel& channel, Seconds timeout, Backlog& backlog) {
  return std::jthread([&channel, timeout, &backlog](const std::stop_token& stop) {
    try {
      Wakeup closing;
      const std::stop_callback wake(stop, [&] { closing.signal(); });
      wire::ToMember answer;
      answer.mutable_heartbeat()->set_timeout_seconds(timeout.count());
      while (!stop.stop_requested() && backlog.size() < kLongestBacklog) {
        channel.wait(Seconds(1), {closing.fd()});
        attend(channel, answer.SerializeAsString(), backlog);
      }
    } catch (const std::exception& error) {
      warn("cannot answer members before the checkpoint is read: " + explain(error));
    }
  });
}

}  // namespace paceline
