#include "common/link/scheduler_link.h"

#include <climits>
#include <utility>

#include "common/base/error.h"
#include "common/base/version.h"
#include "common/net/interfaces.h"
#include "common/program/checkpoint_options.h"
#include "common/program/console.h"
#include "common/program/job_news.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

constexpr const char* kScheduler = "scheduler";
constexpr Seconds kQuietWait{3};
constexpr int kRoomPackets = 4;

bool takes_slow_lane(const wire::ToScheduler& message) {
  const wire::CheckpointPart& part = message.checkpoint();
  return holds_values(part) || part.has_piece() || part.last() || message.has_weights() ||
         message.has_model() || message.has_shard() || message.has_leave();
}

wire::Stop stop_with(const std::string& error, bool own_fault) {
  wire::Stop stop;
  stop.set_error(error);
  stop.set_own_fault(own_fault);
  return stop;
}

}  // namespace

SchedulerLink::SchedulerLink(const MemberConfig& config, wire::Join join, Handler handler)
    : SchedulerLink(
          config, std::move(join),
          PacketHandler([handler = std::move(handler)](const Packet<wire::ToMember>& order) {
            handler(order.header);
          })) {}

SchedulerLink::SchedulerLink(const MemberConfig& config, wire::Join join, PacketHandler handler,
                             std::shared_ptr<Wakeup> room)
    : scheduler_{config.scheduler_host, config.scheduler_port},
      has_secret_(!config.secret.empty()),
      timeout_(config.start_timeout),
      handler_(std::move(handler)),
      room_(std::move(room)) {
  join.set_protocol(kProtocolVersion);
  join.set_rank(config.rank);
  const std::string listed_as = environment_variable(kHostVariable);
  join.set_host(listed_as.empty() ? host_name() : listed_as);
  join.set_process(number_variable(kProcessVariable, 0, INT_MAX, 0));
  join.set_build(build_name());
  join.set_machine(machine_identity());
  join.set_loopback(loopback_identity());
  join.set_workers(config.workers);
  join.set_servers(config.servers);
  channel_.dial(scheduler_, kScheduler, Protection::of_scheduler(config.secret));
  Packet<wire::ToScheduler> packet;
  *packet.header.mutable_join() = std::move(join);
  transmit(std::move(packet));
  thread_ = std::thread([this] { run(); });
}

SchedulerLink::~SchedulerLink() {
  closing_ = true;
  outbox_.wakeup()->signal();
  thread_.join();
}

void SchedulerLink::send(Packet<wire::ToScheduler> packet) {
  if (takes_slow_lane(packet.header)) ++slow_packets_;
  outbox_.post(std::move(packet));
}

bool SchedulerLink::has_room() const { return slow_packets_ < kRoomPackets; }

void SchedulerLink::send_queued() {
  for (auto& packet : outbox_.take()) {
    if (takes_slow_lane(packet.header)) {
      slow_lane_.push_back(std::move(packet));
      advance_slow_lane();
    } else {
      transmit(std::move(packet));
    }
  }
  advance_slow_lane();
}

void SchedulerLink::advance_slow_lane() {
  for (; !slow_lane_.empty() && window_.open(); slow_lane_.pop_front()) {
    window_.charge(slow_lane_.front().payloads);
    transmit(std::move(slow_lane_.front()));
    if (--slow_packets_ < kRoomPackets && room_) room_->signal();
  }
}

void SchedulerLink::transmit(Packet<wire::ToScheduler> packet) {
  if (packet.header.has_step()) stamp_.set_step(packet.header.step().step());
  *packet.header.mutable_stamp() = stamp_;
  channel_.send(kScheduler, packet.header.SerializeAsString(), std::move(packet.payloads));
}

void SchedulerLink::run() {
  wire::ToMember last;
  try {
    *last.mutable_stop() = converse();
  } catch (const std::exception& error) {
    *last.mutable_stop() = stop_with(error.what(), true);
  }
  if (!closing_) handler_({std::move(last), {}});
}

wire::Stop SchedulerLink::converse() {
  AwakeClock clock;
  Seconds heard = clock.advance(Clock::now());
  Seconds spoke = heard;
  bool answered = false;
  bool announced = false;
  while (!closing_) {
    const Seconds beat = heartbeat_period(timeout_);
    channel_.wait(beat / 2, {outbox_.wakeup()->fd()});
    const Seconds now = clock.advance(Clock::now());
    send_queued();
    while (auto delivery = channel_.receive()) {
      wire::ToMember order;
      if (!order.ParseFromString(delivery->header)) {
        fail("{} is not a Paceline scheduler", scheduler_.text());
      }
      heard = now;
      answered = true;
      if (const auto signal = static_cast<int>(order.stop().signal()))
        tell_launcher({JobNews::Kind::kInterrupted, {}, signal});
      if (order.has_stop()) {
        channel_.acknowledge(kScheduler);
        return order.stop();
      }
      if (order.has_welcome()) stamp_ = order.stamp();
      if (order.has_heartbeat()) {
        timeout_ = Seconds(order.heartbeat().timeout_seconds());
      } else {
        handler_({std::move(order), std::move(delivery->payloads)});
      }
    }
    for (const LinkEvent& event : channel_.take_events()) {
      if (event.kind == LinkEvent::Kind::kRefused)
        throw Error(describe_refusal(scheduler_, has_secret_));
      if (event.kind == LinkEvent::Kind::kDown) {
        return stop_with(fmt::format("lost the scheduler at {}", scheduler_.text()), false);
      }
    }
    if (now - heard > (answered ? silence_limit(timeout_) : timeout_)) {
      tell_launcher({JobNews::Kind::kTransient});
      const char* what = answered ? "has been silent for" : "did not answer within";
      fail("the scheduler at {} {} {:g} s", scheduler_.text(), what, timeout_.count());
    }
    if (!answered && now > kQuietWait && !std::exchange(announced, true)) {
      tell_launcher({JobNews::Kind::kCutOff});
      warn(fmt::format("cannot reach the scheduler at {} yet; still trying", scheduler_.text()));
    }
    if (answered && now - spoke >= beat) {
      Packet<wire::ToScheduler> packet;
      packet.header.mutable_heartbeat();
      transmit(std::move(packet));
      spoke = now;
    }
  }
  return {};
}

void await_route_to_scheduler(const MemberConfig& config) {
  const Time end = Clock::now() + config.start_timeout;
  for (bool first = true;; first = false) {
    try {
      local_address_towards({config.scheduler_host, config.scheduler_port});
      return;
    } catch (const Error& error) {
      if (Clock::now() >= end) {
        tell_launcher({JobNews::Kind::kTransient});
        throw;
      }
      if (first) {
        tell_launcher({JobNews::Kind::kCutOff});
        warn(fmt::format("cannot reach the scheduler yet, and still trying: {}", error.what()));
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
  }
}

std::string describe_refusal(const Endpoint& scheduler, bool has_secret) {
  return fmt::format(
      "{} refused the connection: {}, or is not a Paceline scheduler.\n  Pass the job's "
      "--secret-file. Under a launcher, a worker's wrapper must pass on PACELINE_SECRET_SOCKET.",
      scheduler.text(), has_secret ? "it has another secret or none" : "it needs a secret");
}

void throw_if_failed(const wire::Stop& stop) {
  if (stop.error().empty()) return;
  if (stop.cannot_resume()) throw CannotResume(stop.error());
  if (stop.own_fault()) throw Error(stop.error());
  throw JobStopped(stop.error());
}

}  // namespace paceline
