#include "launcher/agent/agent.h"

#include <fcntl.h>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/agent/agent_host.h"
#include "launcher/agent/agent_line.h"
#include "launcher/agent/member_processes.h"
#include "launcher/process/process_tree.h"

namespace paceline {
namespace {

// Beyond this, members' output waits for the way back to the launcher.
constexpr std::size_t kMostUnsent = std::size_t{1} << 20;
// For whoever else notices a frozen process, and can say more about it.
constexpr Seconds kHeadStart{1};
constexpr int kLargestPipe = 1 << 20;  // bytes, for any user

FileDescriptor copy_of(int descriptor) {
  FileDescriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_errno("the agent has no way to the launcher");
  return copy;
}

// Talks to the launcher over standard input and output, and notices when that has gone.
class Agent {
 public:
  Agent(Seconds timeout, std::function<bool()> watchdog_alive)
      : timeout_(timeout), watchdog_alive_(std::move(watchdog_alive)) {}

  void run() {
    wire::FromAgent greeting;
    *greeting.mutable_hello() = describe_this_host();
    greeting.mutable_hello()->set_public_key(std::string(bytes_of(keys_.public_key)));
    if (spare_port_) greeting.mutable_hello()->set_spare_port(bound_endpoint(spare_port_).port);
    send(greeting);
    loop_.run([this](int signal) { on_signal(signal); }, [this] { return turn(); });
  }

 private:
  // The launcher decides what follows, since the whole job may have got the signal and then needs
  // this host for its last checkpoint.
  void on_signal(int signal) {
    if (signal == SIGCHLD) return members_.on_sigchld();
    if (members_.stopping()) return;
    wire::FromAgent news;
    news.set_interrupted(signal);
    send(news);
    if (!assigned_) members_.stop_all();
  }

  bool turn() {
    if (orders_.ended() && !assigned_ && !members_.stopping()) {
      fail(
          "the agent's standard input closed before its orders came. Does ssh have the option -n?");
    }
    const bool abandoned = loop_.now() - heard_ > timeout_;
    const bool alone = abandoned || orders_.ended() || !watchdog_alive_();
    // When the launcher is silent, members have had just as long to notice, and get no more time.
    if (abandoned || (alone && expendable_)) members_.kill_all();
    if (alone || (complete_ && members_.empty())) members_.stop_all();
    members_.tick();
    if (!members_.suspended() && loop_.now() - spoke_ >= heartbeat_period(timeout_))
      send_heartbeat();
    members_.pause_output(!alone && news_.unwritten() > kMostUnsent);
    return !members_.stopped() || (!alone && news_.unwritten() > 0);
  }

  void on_input(std::string_view bytes) {
    heard_ = loop_.now();
    for (const AgentLineReader::Line& line : lines_.add(bytes)) {
      wire::ToAgent order;
      if (!line.message || !order.ParseFromString(line.bytes)) continue;
      try {
        on_order(order);
      } catch (const std::exception& error) {
        wire::FromAgent news;
        news.set_failure(explain(error));
        if (!members_.stopping()) send(news);
        members_.stop_all();
      }
    }
  }

  void on_order(const wire::ToAgent& order) {
    if (order.has_assignment() && !members_.stopping() && !complete_) {
      start(order.assignment());
    } else if (order.has_kill()) {
      members_.kill(order.kill());
    } else if (order.has_signal_workers()) {
      members_.signal_workers(static_cast<int>(order.signal_workers()));
    } else if (order.has_suspend()) {
      members_.suspend(order.suspend());
    } else if (order.has_stop()) {
      if (std::exchange(told_to_stop_, true)) return members_.kill_all();
      members_.stop_all();
    } else if (order.has_stop_after_saving()) {
      told_to_stop_ = true;
      wire::FromAgent news;
      news.set_saving(true);
      if (members_.stop_after_saving()) send(news);
    }
  }

  void start(const std::string& sealed) {
    assigned_ = true;
    const std::optional<std::string> text = unseal(sealed, keys_);
    wire::Assignment assignment;
    if (!text || !assignment.ParseFromString(*text)) fail("the launcher's orders arrived damaged");
    complete_ = !assignment.more_follow();
    expendable_ = assignment.expendable();
    if (const std::string warning = enter_directory(assignment.directory()); !warning.empty()) {
      wire::FromAgent news;
      news.set_warning(warning);
      send(news);
    }
    for (const wire::Assignment::Process& process : assignment.processes())
      members_.start(process.member(), command_for(process, assignment.search_path()),
                     process.worker());
  }

  void send_heartbeat() {
    wire::FromAgent news;
    news.set_heartbeat(true);
    send(news);
  }

  void send(const wire::FromAgent& news) {
    spoke_ = loop_.now();
    news_.write(to_agent_line(news.SerializeAsString()));
  }

  Seconds timeout_;
  std::function<bool()> watchdog_alive_;
  KeyPair keys_ = KeyPair::random();
  FileDescriptor spare_port_ = reserve_port();
  EventLoop loop_{{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGCHLD}};
  PipeWriter news_{loop_, copy_of(STDOUT_FILENO)};
  AgentLineReader lines_;
  PipeReader orders_{loop_, copy_of(STDIN_FILENO),
                     [this](std::string_view bytes) { on_input(bytes); }};
  MemberProcesses members_{loop_, timeout_ + kHeadStart,
                           [this](const wire::FromAgent& news) { send(news); }};
  Seconds heard_{0};
  Seconds spoke_{0};
  bool told_to_stop_ = false;
  bool assigned_ = false;
  bool complete_ = false;  // no more assignments follow
  bool expendable_ = false;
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
  // MPICH ends a process whose input fills its pipe, as the orders for a long command would.
  ::fcntl(STDIN_FILENO, F_SETPIPE_SZ, kLargestPipe);
  return run_with_watchdog(
      [&](const std::function<bool()>& watchdog_alive) {
        Agent(Seconds(timeout), watchdog_alive).run();
        return 0;
      },
      Seconds(timeout) + kHeadStart);
}

}  // namespace paceline
