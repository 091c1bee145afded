#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <thread>

#include "common/base/mailbox.h"
#include "common/link/send_window.h"
#include "common/net/channel.h"
#include "common/program/member_config.h"
#include "proto/control.pb.h"

namespace paceline {

// A member's connection to the scheduler. It joins, and then keeps heartbeats going on a thread of
// its own, however busy the member is.
class SchedulerLink {
 public:
  // Runs on the link's thread, and must not block. The last order is always a Stop: the link makes
  // one up when the scheduler is lost or silent.
  using Handler = std::function<void(const wire::ToMember&)>;
  // The same, with the values that follow an order.
  using PacketHandler = std::function<void(Packet<wire::ToMember>)>;

  // Fills in the parts of `join` that `config` gives.
  SchedulerLink(const MemberConfig& config, wire::Join join, Handler handler);
  // `room`, if given, is signalled when has_room() may have become true.
  SchedulerLink(const MemberConfig& config, wire::Join join, PacketHandler handler,
                std::shared_ptr<Wakeup> room = nullptr);
  SchedulerLink(const SchedulerLink&) = delete;
  SchedulerLink& operator=(const SchedulerLink&) = delete;
  ~SchedulerLink();

  // Any thread may call. Never blocks. Parts of checkpoints and models, and a member's last
  // message, keep their order in a slow lane. All else, heartbeats above all, overtakes those that
  // have to wait there.
  void send(Packet<wire::ToScheduler> packet);

  // Whether the slow lane is nearly empty. A sender that waits for this bounds its memory.
  bool has_room() const;

 private:
  void run();
  wire::Stop converse();
  void transmit(Packet<wire::ToScheduler> packet);
  void send_queued();
  void advance_slow_lane();

  Endpoint scheduler_;
  bool has_secret_;
  Seconds timeout_;
  PacketHandler handler_;
  std::shared_ptr<Wakeup> room_;
  wire::Stamp stamp_;
  Channel channel_;
  Mailbox<Packet<wire::ToScheduler>> outbox_;
  std::deque<Packet<wire::ToScheduler>> slow_lane_;
  std::atomic<int> slow_packets_ = 0;  // in the outbox or the lane
  SendWindow window_{outbox_.wakeup()};
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

// Waits, up to the start timeout, until the scheduler's name has an address and a route. In a
// container it may get those only when the scheduler starts. Throws Error.
void await_route_to_scheduler(const MemberConfig& config);

// What to say when the handshake with a scheduler fails.
std::string describe_refusal(const Endpoint& scheduler, bool has_secret);

// Throws what `stop` stands for, unless all is well.
void throw_if_failed(const wire::Stop& stop);

}  // namespace paceline
