#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/agent/agent_line.h"
#include "launcher/process/watched_child.h"
#include "proto/agent.pb.h"

namespace paceline {

// The launcher's connection to one host. It copies the working directory there if asked to, then
// starts the agent and talks to it.
class AgentLink {
 public:
  struct Config {
    std::optional<Command> copy;
    Command agent;
    Seconds timeout;
    Seconds start_timeout;
    bool retries = false;  // again and again, for the shorter of those
  };

  struct Events {
    std::function<void(const wire::FromAgent&)> on_message;  // all but the hello and heartbeats
    std::function<void(const std::string& line)> on_text;    // by ssh, rsync or a login script
    std::function<void(const std::string& cause)> on_loss;   // once: it is out of reach from now on
  };

  AgentLink(EventLoop& loop, Config config, Events events)
      : loop_(&loop), config_(std::move(config)), events_(std::move(events)) {}

  // Throws Error if the program cannot be run.
  void open();

  void reap();  // after SIGCHLD
  void tick();  // several times a second

  void assign(const wire::Assignment& assignment);
  void suspend(bool suspended);
  void kill(std::size_t member);
  void signal_workers(int signal);
  // Has the members stopped, or the second time killed. Gives up on a host that has none yet.
  void stop();
  // Counts as a first stop. An agent whose scripts handle SIGTERM says so, and waits for them.
  void stop_after_saving();
  // The agent, if it still runs, ends its members when it misses us.
  void hang_up();

  // Where somebody else could write `heartbeat_line` for us now, or -1.
  int idle_pipe() const { return orders_ && orders_->unwritten() == 0 ? orders_->fd() : -1; }
  static std::string heartbeat_line();

  bool opened() const { return child_ != nullptr; }
  bool running() const { return connected() || retry_at_; }
  bool lost() const { return lost_; }
  bool copying() const { return copying_; }
  const std::optional<wire::Hello>& hello() const { return hello_; }

 private:
  bool connected() const { return opened() && child_->running(); }
  void run(const Command& command);
  void on_output(bool errors, std::string_view bytes);
  void send(const wire::ToAgent& order);
  void lose(const std::string& cause);
  std::string with_last_output(const std::string& cause) const;

  EventLoop* loop_;
  Config config_;
  Events events_;
  std::unique_ptr<WatchedChild> child_;
  std::unique_ptr<PipeWriter> orders_;
  std::string program_;
  AgentLineReader output_;
  AgentLineReader errors_;
  std::deque<std::string> last_output_;
  std::optional<wire::Hello> hello_;
  std::optional<Seconds> first_tried_;
  std::optional<Seconds> retry_at_;
  Seconds started_{0};
  Seconds heard_{0};
  Seconds spoke_{0};
  bool copying_ = false;
  bool assigned_ = false;
  bool abandoned_ = false;
  bool lost_ = false;
};

}  // namespace paceline
