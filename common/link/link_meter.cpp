#include "common/link/link_meter.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "common/net/tcp_state.h"
#include "proto/accounts.pb.h"

namespace paceline {

struct LinkMeter::Backlog {
  void add(int change) {
    const std::lock_guard lock(mutex);
    if (messages == 0 || messages + change == 0) settle();
    messages += change;
    if (messages == 0) drained = since + queueing;
  }

  Seconds take(Seconds new_queueing) {
    const std::lock_guard lock(mutex);
    settle();
    queueing = new_queueing;
    return std::exchange(total, {});
  }

  void settle() {
    const Time now = Clock::now();
    total += (messages > 0 ? now : std::clamp(drained, since, now)) - since;
    since = now;
  }

  std::mutex mutex;
  int messages = 0;
  Time since;
  // What was written last is still in the queues along its way for this long.
  Seconds queueing{};
  Time drained;
  Seconds total{};
};

LinkMeter::LinkMeter() : backlog_(std::make_shared<Backlog>()) {}

void LinkMeter::sending(std::vector<Payload>& payloads) {
  if (payloads.empty()) return;
  backlog_->add(1);
  std::shared_ptr<const void>& token = payloads.back().until_written;
  token = {nullptr, [backlog = backlog_, kept = token](const void*) { backlog->add(-1); }};
}

void LinkMeter::hold(bool waiting) { backlog_->add(waiting ? 1 : -1); }

void LinkMeter::take(int descriptor, int peer, wire::Account& account) {
  const TcpState state = read_tcp_state(descriptor);
  if (!state.open) return;
  const Seconds queued =
      backlog_->take(state.round_trip - std::min(state.round_trip, state.least_round_trip));
  const Counters now{state.bytes_acknowledged, state.bytes_received, state.flowing};
  const Counters then = std::exchange(taken_, now);
  // Counters that run backwards are another connection's.
  if (now.sent < then.sent || now.received < then.received) return;
  if (now.sent == then.sent && now.received == then.received && queued == Seconds(0)) return;
  // Kernels before 4.10, and some sandboxes, do not time connections.
  const bool timed = state.flowing > Seconds(0);
  wire::LinkAccount& link = *account.add_links();
  link.set_peer(peer);
  link.set_bytes_sent(now.sent - then.sent);
  link.set_bytes_received(now.received - then.received);
  link.set_limited(
      (timed ? std::clamp(now.flowing - then.flowing, Seconds(0), queued) : queued).count());
}

}  // namespace paceline
