#include "launcher/agent/agent.h"

#include <fcntl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/agent/agent_host.h"
#include "launcher/agent/agent_line.h"
#include "launcher/process/process_tree.h"
#include "launcher/process/watched_child.h"

namespace paceline {
namespace {

// Beyond this, members' output waits for the way back to the launcher.
constexpr std::size_t kMostUnsent = std::size_t{1} << 20;
// For whoever else notices a frozen process, and can say more about it.
constexpr Seconds kHeadStart{1};

FileDescriptor copy_of(int descriptor) {
  FileDescriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_errno("the agent has no way to the launcher");
  return copy;
}

class Agent {
 public:
  Agent(Seconds timeout, std::function<bool()> keeper_alive)
      : timeout_(timeout), keeper_alive_(std::move(keeper_alive)) {}

  void run() {
    wire::FromAgent greeting;
    *greeting.mutable_hello() = describe_this_host();
    greeting.mutable_hello()->set_public_key(std::string(bytes_of(keys_.public_key)));
    if (spare_port_) greeting.mutable_hello()->set_spare_port(bound_endpoint(spare_port_).port);
    send(greeting);
    loop_.run([this](int signal) { on_signal(signal); }, [this] { return turn(); });
  }

 private:
  void on_signal(int signal) {
    if (signal != SIGCHLD) return pass_on(signal);
    if (!stopping_) reap();
    swept_.reset();
  }

  // The whole job may have got the signal, and needs this host for its last checkpoint.
  void pass_on(int signal) {
    if (stopping_) return;
    wire::FromAgent news;
    news.set_interrupted(signal);
    send(news);
    if (!assigned_) stop();
  }

  // The scheduler watches a member only between its joining and its leaving.
  void look_for_frozen(Seconds now) {
    looked_ = now;
    for (const auto& [number, member] : members_) {
      if (suspended_ || !member->stopped()) {
        stopped_since_.erase(number);
      } else if (now - stopped_since_.emplace(number, now).first->second > timeout_ + kHeadStart) {
        stopped_since_.erase(number);
        wire::FromAgent news;
        news.set_frozen(number);
        send(news);
      }
    }
  }

  void reap() {
    std::erase_if(members_, [this](auto& entry) {
      const std::optional<Exit> exit = entry.second->reap();
      if (!exit) return false;
      wire::FromAgent news;
      news.mutable_exit()->set_member(entry.first);
      news.mutable_exit()->set_status(exit->status);
      news.mutable_exit()->set_signal(exit->signal);
      send(news);
      return true;
    });
  }

  // Reaps the orphans that we have adopted, and counts what still runs. While members stop, one
  // that has ended stays unreaped: it may be a wrapper whose program is still cleaning up.
  void sweep() {
    swept_ = loop_.now();
    alive_ = 0;
    for (const Descendant& process : descendants_of(::getpid())) {
      const auto is_member = [&](const auto& entry) { return entry.second->pid() == process.pid; };
      // One that runs as another user is beyond our reach, and one that looks ended may have
      // threads.
      if (::kill(process.pid, killing_ ? SIGKILL : 0) == 0 && !process.ended) ++alive_;
      if (process.ended && process.parent == ::getpid() &&
          std::ranges::none_of(members_, is_member)) {
        ::waitpid(process.pid, nullptr, WNOHANG);
      }
    }
    if (stopping_ && (alive_ == 0 || killing_)) reap();
  }

  bool turn() {
    const Seconds now = loop_.now();
    // The members have had just as long to notice, so they get no more time.
    const bool abandoned = now - heard_ > timeout_;
    if (orders_.ended() && !assigned_ && !stopping_) {
      fail(
          "the agent's standard input closed before its orders came. Does ssh have the option -n?");
    }
    const bool alone = abandoned || orders_.ended() || !keeper_alive_();
    killing_ = killing_ || (alone && expendable_);
    if (!stopping_ && (alone || (complete_ && members_.empty()))) stop();
    if (!stopping_ && now - looked_ > Seconds(0.25)) look_for_frozen(now);
    killing_ = killing_ || abandoned || (stopping_ && now - *stopping_ > kTimeToStop);
    if (!swept_ || (stopping_ && now - *swept_ > Seconds(0.05))) sweep();
    if (!suspended_ && now - spoke_ >= heartbeat_period(timeout_)) {
      wire::FromAgent pulse;
      pulse.set_heartbeat(true);
      send(pulse);
    }
    if (const bool full = !alone && news_.unwritten() > kMostUnsent;
        full != std::exchange(paused_, full)) {
      for (const auto& [number, member] : members_) member->set_paused(full);
    }
    return !stopping_ || !members_.empty() || alive_ > 0 || (!alone && news_.unwritten() > 0);
  }

  void hear(std::string_view bytes) {
    heard_ = loop_.now();
    for (const AgentLineReader::Line& line : lines_.add(bytes)) {
      wire::ToAgent order;
      if (!line.message || !order.ParseFromString(line.bytes)) continue;
      try {
        obey(order);
      } catch (const std::exception& error) {
        give_up(explain(error));
      }
    }
  }

  void obey(const wire::ToAgent& order) {
    if (order.has_assignment() && !stopping_ && !complete_) {
      assigned_ = true;
      const std::optional<std::string> text = unseal(order.assignment(), keys_);
      wire::Assignment assignment;
      if (!text || !assignment.ParseFromString(*text))
        fail("the launcher's orders arrived damaged");
      complete_ = !assignment.more_follow();
      expendable_ = assignment.expendable();
      start(assignment);
    } else if (order.has_kill()) {
      if (const auto member = members_.find(order.kill()); member != members_.end()) {
        for (const Descendant& process : descendants_of(member->second->pid()))
          ::kill(process.pid, SIGKILL);
        member->second->signal(SIGKILL);
      }
    } else if (order.has_suspend()) {
      suspended_ = order.suspend();
      signal_descendants(suspended_ ? SIGSTOP : SIGCONT);
    } else if (order.has_stop()) {
      killing_ = killing_ || std::exchange(told_to_stop_, true);
      if (!stopping_) stop();
    }
  }

  void start(const wire::Assignment& assignment) {
    if (const std::string doubt = enter_directory(assignment.directory()); !doubt.empty()) {
      wire::FromAgent news;
      news.set_warning(doubt);
      send(news);
    }
    for (const wire::Assignment::Process& process : assignment.processes()) {
      const auto relay = [this, number = process.member()](bool errors, std::string_view text) {
        wire::FromAgent news;
        news.mutable_output()->set_member(number);
        news.mutable_output()->set_errors(errors);
        news.mutable_output()->set_text(std::string(text));
        send(news);
      };
      members_[process.member()] = std::make_unique<WatchedChild>(
          loop_, command_for(process, assignment.search_path()), relay);
    }
  }

  void give_up(const std::string& cause) {
    if (stopping_) return;
    wire::FromAgent news;
    news.set_failure(cause);
    send(news);
    stop();
  }

  void stop() {
    stopping_ = loop_.now();
    suspended_ = false;
    swept_.reset();
    signal_descendants(killing_ ? SIGKILL : SIGTERM);
    signal_descendants(SIGCONT);
  }

  void send(const wire::FromAgent& news) {
    spoke_ = loop_.now();
    news_.write(to_agent_line(news.SerializeAsString()));
  }

  Seconds timeout_;
  std::function<bool()> keeper_alive_;
  KeyPair keys_ = KeyPair::random();
  FileDescriptor spare_port_ = reserve_port();
  EventLoop loop_{{SIGINT, SIGTERM, SIGHUP, SIGCHLD}};
  PipeWriter news_{loop_, copy_of(STDOUT_FILENO)};
  AgentLineReader lines_;
  PipeReader orders_{loop_, copy_of(STDIN_FILENO), [this](std::string_view bytes) { hear(bytes); }};
  std::map<std::uint32_t, std::unique_ptr<WatchedChild>> members_;  // that still run
  std::map<std::uint32_t, Seconds> stopped_since_;
  Seconds looked_{0};
  Seconds heard_{0};
  Seconds spoke_{0};
  std::optional<Seconds> stopping_;  // since when
  std::optional<Seconds> swept_;     // none: it is due
  int alive_ = 0;
  bool told_to_stop_ = false;
  bool killing_ = false;
  bool assigned_ = false;
  bool complete_ = false;  // no more assignments follow
  bool expendable_ = false;
  bool suspended_ = false;
  bool paused_ = false;
};

}  // namespace

int agent_command(const std::vector<std::string>& arguments) {
  double timeout = 30;
  CommandLine flags("paceline agent",
                    "Runs one host's members for paceline launch, which starts it.");
  flags.number("--timeout", timeout, {1, 1e6}, "seconds that the launcher may be silent");
  if (!flags.parse(arguments)) return 0;
  if (::isatty(STDIN_FILENO) != 0) {
    fail<UsageError>("the agent is for paceline launch, and cannot work through a terminal");
  }
  return run_with_keeper(
      [&](const std::function<bool()>& keeper_alive) {
        Agent(Seconds(timeout), keeper_alive).run();
        return 0;
      },
      Seconds(timeout) + kHeadStart);
}

}  // namespace paceline
