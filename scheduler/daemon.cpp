#include "scheduler/daemon.h"

#include <algorithm>
#include <csignal>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/base/version.h"
#include "common/net/channel.h"
#include "common/net/stray_log.h"
#include "common/program/program.h"
#include "scheduler/disk_signals.h"
#include "scheduler/launcher_input.h"
#include "scheduler/record/status.h"
#include "scheduler/run_writer.h"
#include "scheduler/startup_heartbeats.h"

namespace paceline {
namespace {

constexpr Seconds kTick{0.1};
// For members to read their last order and hang up.
constexpr Seconds kFarewell{1};
constexpr Seconds kStatusPeriod{1};

class Daemon {
 public:
  Daemon(FileDescriptor listener, const std::string& secret, const JobConfig& job,
         const RecorderConfig& recorder, const CheckpointOptions& checkpoints)
      : launcher_(recorder.launched()),
        channel_(std::in_place, std::move(listener), Protection::of_scheduler(secret),
                 (job.min_workers > 0 ? 2 : 1) * job.workers + job.servers),
        opened_run_(open_run(job, recorder, checkpoints)),
        job_(run_.complete(job)) {
    // A launcher tells us of exits, so there is no hurry to guess.
    if (recorder.launched()) channel_->set_patience(silence_limit(job.timeout));
  }

  void run() {
    for (auto& early : std::exchange(backlog_, {}))
      std::visit([this](auto& news) { receive(std::move(news)); }, early);
    while (!job_.ended() || job_.holds_members()) {
      publish_status();
      turn();
    }
    run_.recorder().publish_status("");
    connected_.erase(job_.outcome().silent_peer);
    const Time end = Clock::now();
    tell_launcher({JobNews::Kind::kSaving});
    // A failure is written at once, in case somebody is about to kill us.
    const bool failed = job_.phase() == JobPhase::kFailed;
    if (failed) conclude(end);
    while (!connected_.empty() && Clock::now() < end + kFarewell) turn();
    if (!failed) await_last_acknowledgements(end);
    // Whatever strangers hold, saving the model must find a descriptor.
    channel_.reset();
    if (!failed) return conclude(end);
    if (run_.checkpoints().coordinator().refused()) throw CannotResume(job_.error());
    if (stop_signal() != 0) throw Interrupted(stop_signal());
    if (interruption_ != 0) throw Interrupted(interruption_);
    if (job_.outcome().member_at_fault) throw JobStopped(job_.error());
    throw Error(job_.error());
  }

 private:
  std::unique_ptr<RunWriter> open_run(const JobConfig& job, const RecorderConfig& recorder,
                                      const CheckpointOptions& checkpoints) {
    const std::jthread heartbeats = send_startup_heartbeats(*channel_, job.timeout, backlog_);
    std::unique_ptr<RunWriter> run;
    DiskSignals signals(signals_, recorder.directory);
    await_disk(
        recorder.directory, [&] { run = std::make_unique<RunWriter>(recorder, job, checkpoints); },
        [&] { signals.take(); });
    signals.put_back();
    return run;
  }

  // The job and the run are the other thread's meanwhile.
  void conclude(Time end) {
    RunDisk& disk = *run_.recorder().disk();
    DiskSignals signals(signals_, disk.path(), first_signal_, insisted_);
    const auto keep_waiting = [&] {
      if (signals.interrupted()) run_.checkpoints().begin_stop(Clock::now());
      return !signals.repeated();
    };
    const bool failed = job_.phase() == JobPhase::kFailed;
    await_disk(
        disk.path(), [&] { run_.conclude(job_, end, keep_waiting); },
        [&] {
          signals.take();
          for (const JobNews& news : launcher_.take()) {
            if (news.kind == JobNews::Kind::kInterrupted) signals.note_interruption();
          }
          // SIGKILL may follow, so the model had better go to another disk now.
          if (signals.repeated() || (signals.interrupted() && !failed)) disk.hurry(Clock::now());
        });
  }

  int stop_signal() const { return job_.outcome().stop_signal; }

  void on_signals() {
    while (const int signal = signals_.take()) {
      const Time now = Clock::now();
      if (signal == SIGQUIT) {
        end_at_once(signal);
      } else if (first_signal_ && now - *first_signal_ > kSameSignal) {
        insisted_ = true;
        end_at_once(signal);
      } else {
        if (!first_signal_) first_signal_ = now;
        stop(signal);
      }
      carry_out_effects();
    }
    for (const JobNews& news : launcher_.take()) {
      if (news.kind == JobNews::Kind::kInterrupted) stop(news.signal);
      if (news.kind == JobNews::Kind::kDied) job_.process_ended(news.process);
      if (news.kind == JobNews::Kind::kDeparting) job_.process_departs(news.process, news.signal);
      for (const MemberId& worker : news.members) job_.worker_exited(worker.rank);
      carry_out_effects();
    }
  }

  // A member that is cut off just now would otherwise find us gone, and fail.
  void await_last_acknowledgements(Time end) {
    const auto has_not_heard = [this](const PeerId& peer) {
      return job_.roster().find(peer) != nullptr && channel_->awaits_acknowledgement(peer);
    };
    while (std::ranges::any_of(connected_, has_not_heard) && !first_signal_ &&
           Clock::now() < end + silence_limit(job_.config().timeout)) {
      turn();
    }
  }

  void stop(int signal) {
    run_.checkpoints().begin_stop(Clock::now());
    run_.hurry_model();
    job_.request_stop(signal);
  }

  // Unless it was stopping, the job may still take a last checkpoint of a whole step.
  void end_at_once(int signal) {
    if (insisted_ && job_.holds_members()) run_.checkpoints().abandon();
    if (job_.ended()) return;
    interruption_ = stop_signal() != 0 ? stop_signal() : signal;
    if (job_.stopping()) run_.checkpoints().abandon();
    job_.abort(describe_interruption(interruption_));
  }

  void turn() {
    channel_->wait(
        kTick, {signals_.fd(), launcher_.fd(), run_.descriptor(), run_.checkpoints().descriptor()});
    on_signals();
    const Time now = Clock::now();
    while (auto delivery = channel_->receive()) receive(std::move(*delivery));
    for (const LinkEvent& event : channel_->take_events()) receive(event);
    if (now - ticked_ >= kTick) job_.tick(ticked_ = Clock::now());
    carry_out_effects();
    run_.checkpoints().follow(job_, now);
    run_.recorder().watch_disk();
    if (stop_signal() != 0 && run_.checkpoints().overdue(now)) end_at_once(stop_signal());
    carry_out_effects();
  }

  void carry_out_effects() {
    while (std::optional<Effects> effects = run_.next_effects(job_)) {
      for (const JobNews& news : effects->news) tell_launcher(news);
      for (const std::string& notice : effects->notices) complain(strays_, notice);
      for (Order& order : effects->orders) {
        channel_->send(order.peer, order.message.SerializeAsString(), std::move(order.payloads));
      }
    }
  }

  void receive(Delivery delivery) {
    Packet<wire::ToScheduler> packet{.payloads = std::move(delivery.payloads)};
    if (!packet.header.ParseFromString(delivery.header)) {
      complain(strays_, "dropped a message: it is malformed");
    } else if (packet.header.has_status_request()) {
      wire::ToMember answer;
      answer.set_status(status_json(job_, run_.recorder().tables()));
      channel_->send(delivery.peer, answer.SerializeAsString());
    } else {
      if (packet.header.has_join()) connected_.insert(delivery.peer);
      job_.receive(delivery.peer, std::move(packet), Clock::now());
      carry_out_effects();
    }
  }

  void receive(const LinkEvent& event) {
    if (event.kind == LinkEvent::Kind::kRefused) {
      return complain(strangers_, fmt::format("{}. If it is a member, it has another secret, or "
                                              "another version of Paceline than {}.",
                                              describe_stranger(event.peer), build_name()));
    }
    if (event.kind == LinkEvent::Kind::kUp) {
      const Member* member = job_.roster().find(event.peer);
      if (member != nullptr && event.resumed)
        reconnections_.warn(describe_reconnection(member->name()));
      return;
    }
    connected_.erase(event.peer);
    job_.disconnected(event.peer);
    carry_out_effects();
  }

  static void complain(StrayLog& log, const std::string& what) {
    if (const std::string line = log.note(what); !line.empty()) warn(line);
  }

  void publish_status() {
    if (Clock::now() - published_ < kStatusPeriod) return;
    published_ = Clock::now();
    run_.recorder().publish_status(status_json(job_, run_.recorder().tables()));
  }

  SignalQueue signals_{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1};
  LauncherInput launcher_;
  std::optional<Channel> channel_;
  Backlog backlog_;
  std::unique_ptr<RunWriter> opened_run_;
  RunWriter& run_ = *opened_run_;
  Job job_;
  std::set<PeerId> connected_;
  StrayLog strangers_;
  StrayLog strays_;  // apart, so that a port scan cannot hide why a member was refused
  StrayLog reconnections_;
  Time ticked_;
  Time published_;
  std::optional<Time> first_signal_;
  bool insisted_ = false;  // by a second signal
  int interruption_ = 0;
};

}  // namespace

void run_scheduler(FileDescriptor listener, const std::string& secret, const JobConfig& job,
                   const RecorderConfig& recorder, const CheckpointOptions& checkpoints) {
  Daemon(std::move(listener), secret, job, recorder, checkpoints).run();
}

}  // namespace paceline
