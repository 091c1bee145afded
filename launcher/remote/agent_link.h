#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/program/secret.h"
#include "launcher/agent/agent_session.h"
#include "launcher/remote/host_dialer.h"

namespace paceline {

// The launcher's link to one host. It copies the working directory there if asked to, then starts
// the agent and talks to it. If the connection closes or stalls, it makes another, and nothing is
// lost or repeated.
class AgentLink {
 public:
  struct Config {
    std::optional<Command> copy;
    Command agent;
    Seconds timeout;
    Seconds start_timeout;
    bool retries = false;  // again and again, for the shorter of those
    // `agent` crosses a network, and may be run again with one more argument.
    bool redials = false;
    bool awaits_host = false;  // which is known to be away, for any length of time
  };

  struct Events {
    std::function<void(const wire::FromAgent&)> on_message;  // of its members and its host
    std::function<void(const std::string& line)> on_text;    // by ssh, rsync or a login script
    std::function<void(const std::string& cause)> on_loss;   // once: it is out of reach from now on
  };

  AgentLink(EventLoop& loop, Config config, Events events)
      : loop_(&loop), config_(std::move(config)), events_(std::move(events)) {}
  AgentLink(const AgentLink&) = delete;
  AgentLink& operator=(const AgentLink&) = delete;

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
  // Hangs up on a host that is still awaited, and reports its loss.
  void give_up();

  // Where somebody else could write `heartbeat_line` for us now, or -1.
  int idle_pipe() const { return current_ != nullptr ? current_->idle_pipe() : -1; }
  static std::string heartbeat_line();

  bool opened() const { return stage_ != Stage::kNew; }
  bool running() const;
  bool assigned() const { return assigned_; }
  bool lost() const { return lost_; }
  bool copying() const { return stage_ == Stage::kCopying; }
  // Whether it `awaits_host`, and that has not answered.
  bool awaiting() const { return config_.awaits_host && out_of_reach_ && running(); }
  // Whether the host had stopped answering, when last we tried. It may have no agent to blame.
  bool out_of_reach() const { return out_of_reach_; }
  // Whether the agent answers, and has had no signal.
  bool takes_members() const { return stage_ == Stage::kTalking && !out_of_reach_ && !ending_; }
  // Zero until the hello.
  Seconds silence() const { return hello_ ? loop_->now() - heard_ : Seconds(0); }
  const std::optional<wire::Hello>& hello() const { return hello_; }

 private:
  enum class Stage : std::uint8_t {
    kNew,
    kKnocking,
    kCopying,
    kStarting,
    kPausing,
    kTalking,
    kOver
  };

  void begin();
  void run(Stage stage);
  void adopt(AgentConnection& connection);
  void on_messages(const std::vector<wire::FromAgent>& messages);
  wire::FromAgent with_open_output(wire::FromAgent news) const;
  void on_early_exit(const Exit& exit);
  void on_exit(const Exit& exit);
  void watch_agent();
  void dial(const std::string& socket);
  void on_answer(HostDialer::Answer answer);
  void send(const wire::ToAgent& order);
  void write(const std::string& lines);
  void lose(const std::string& cause);
  std::string program() const;

  EventLoop* loop_;
  Config config_;
  Events events_;
  Stage stage_ = Stage::kNew;
  KeyPair keys_ = KeyPair::random();
  AgentSession<wire::ToAgent> session_;
  // Stays while later ones serve, since srun and mpirun take their agent with them.
  std::unique_ptr<AgentConnection> first_;
  std::unique_ptr<AgentConnection> latest_;
  AgentConnection* current_ = nullptr;  // one of those
  std::uint64_t connections_ = 0;
  std::optional<HostDialer> dialer_;
  std::optional<wire::Hello> hello_;
  std::string how_it_closed_;  // unless the current connection is open
  Seconds first_tried_{0};
  Seconds retry_at_{0};
  std::optional<Seconds> obey_by_;  // for an agent with no members that has been told to stop
  Seconds heard_{0};
  Seconds spoke_{0};
  bool assigned_ = false;
  bool ending_ = false;  // the agent is on its way out
  bool ended_ = false;   // it has sent its last message
  bool out_of_reach_ = config_.awaits_host;
  bool lost_ = false;
};

}  // namespace paceline
