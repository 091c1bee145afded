#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/plan/member_commands.h"
#include "launcher/process/watched_child.h"

namespace paceline {

// The launcher's paceline-scheduler, and the signals that it takes as orders.
class SchedulerProcess {
 public:
  // Opens its port and starts it. Throws Error.
  SchedulerProcess(EventLoop& loop, const JobPlan& plan, const Deployment& deployment,
                   const std::filesystem::path& directory, const WatchedChild::Handler& output)
      : loop_(&loop), moved_(loop.now()) {
    // Our copy of the socket must close, or members would go on connecting to a dead scheduler.
    const FileDescriptor listener =
        listen_within({deployment.addresses.scheduler, deployment.first_port},
                      plan.config.port != 0 ? plan.config.port : deployment.last_port);
    endpoint_ = bound_endpoint(listener);
    child_.emplace(loop, scheduler_command(plan, listener.get(), directory), output);
  }

  const Endpoint& endpoint() const { return endpoint_; }
  bool running() const { return child_->running(); }
  bool stopped() const { return child_->stopped(); }
  std::optional<Exit> reap() { return child_->reap(); }

  // For how long a signal has kept it stopped. Call it several times a second.
  Seconds frozen_for() {
    if (!stopped()) moved_ = loop_->now();
    return loop_->now() - moved_;
  }

  void workers_exited() const { child_->signal(SIGUSR1); }
  // Unlike SIGTERM, this does not count as a second signal if it has had one of its own.
  void stop_with_checkpoint() const { child_->signal(SIGUSR2); }
  void abort() const {
    child_->signal(SIGQUIT);
    child_->signal(SIGCONT);
  }
  void kill() const { child_->signal(SIGKILL); }
  void suspend(bool suspended) const { child_->signal(suspended ? SIGSTOP : SIGCONT); }

 private:
  EventLoop* loop_;
  Endpoint endpoint_;
  std::optional<WatchedChild> child_;
  Seconds moved_;
};

}  // namespace paceline
