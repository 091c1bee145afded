#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <string>

#include "common/program/secret.h"
#include "launcher/agent/agent_session.h"
#include "launcher/process/event_loop.h"
#include "proto/agent.pb.h"

namespace paceline {

// The abstract Unix socket of the agent whose hello has this key.
std::string agent_socket_name(const std::string& public_key);

// An agent's connection to its launcher: standard input and output at first, and then whichever
// `paceline agent --attach` last proved to come from that launcher.
class LauncherLink {
 public:
  using Handler = std::function<void(const wire::ToAgent& order)>;

  // Sends the hello. `on_order` gets each order once.
  LauncherLink(EventLoop& loop, const wire::Hello& hello, Seconds timeout, Handler on_order);

  // Output is sealed with the launcher's key, if that has come.
  void send(wire::FromAgent news);
  // After every event.
  void tick(bool heartbeats);
  // From now on nobody can attach.
  void close_socket() { listener_ = {}; }

  Seconds silence() const { return loop_->now() - heard_; }
  // Whether the present connection has ended. Another may follow.
  bool closed() const { return current_->input.ended(); }
  // Whether the launcher is known to have gone.
  bool gone() const { return farewell_ || (closed() && !listener_); }
  bool ever_heard() const { return ever_heard_; }
  std::size_t untaken_bytes() const { return session_.untaken_bytes(); }

 private:
  struct Connection {
    Connection(LauncherLink& link, int from, int to);

    AgentLineReader lines;
    PipeWriter output;
    PipeReader input;
    std::string challenge;
  };

  void on_input(Connection& from, std::string_view bytes);
  void listen(const std::string& launcher_key);
  void accept();
  void check(Connection& candidate, const wire::ToAgent::Proof& proof);
  void write(const std::string& lines);

  EventLoop* loop_;
  std::string socket_name_;
  Seconds timeout_;
  Handler on_order_;
  AgentSession<wire::FromAgent> session_;
  std::unique_ptr<Connection> current_;
  std::list<std::unique_ptr<Connection>> candidates_;  // that have yet to prove themselves
  std::uint64_t connection_number_ = 0;
  FileDescriptor listener_;
  std::string launcher_key_;
  Seconds heard_{0};
  Seconds spoke_{0};
  bool ever_heard_ = false;
  bool farewell_ = false;
};

// Joins standard input and output to the agent of that socket, until either end closes or the
// launcher has been silent for `patience`. If there is no such agent, it says so.
void attach_to_agent(const std::string& socket_name, Seconds patience);

}  // namespace paceline
