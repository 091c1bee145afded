#include "launcher/process/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>

#include "common/base/error.h"
#include "common/program/program.h"

namespace paceline {
namespace {

// Passes signals on to `child`, and kills what it leaves behind.
int run_watchdog(pid_t child, const sigset_t& signals, Seconds timeout) {
  constexpr timespec kTick{.tv_nsec = 500'000'000};
  AwakeClock clock;
  Seconds moved{0};
  int status = 0;
  while (::waitpid(child, &status, WNOHANG) == 0) {
    const int signal = ::sigtimedwait(&signals, nullptr, &kTick);
    if (signal > 0 && signal != SIGCHLD) ::kill(child, signal);
    const Seconds now = clock.advance(Clock::now());
    siginfo_t stop{};
    if (::waitid(P_PID, child, &stop, WSTOPPED | WNOHANG | WNOWAIT) != 0 || stop.si_pid == 0)
      moved = now;
    if (now - moved > timeout) ::kill(child, SIGKILL);
  }
  // Some may be stuck in the kernel, and then die when they can.
  for (int round = 0; round < 100 && signal_descendants(SIGKILL) > 0; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  while (::waitpid(-1, nullptr, WNOHANG) > 0) continue;
  return WIFEXITED(status) ? WEXITSTATUS(status) : kExitSignalBase + WTERMSIG(status);
}

bool runs_python(pid_t pid) {
  std::error_code gone;
  const auto program = std::filesystem::read_symlink(fmt::format("/proc/{}/exe", pid), gone);
  return program.filename().string().starts_with("python");
}

}  // namespace

std::optional<Descendant> look_up_process(pid_t pid) {
  std::string text;
  if (pid <= 0 || !std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), text, '\0'))
    return std::nullopt;
  // The fields follow the name, which may hold anything.
  Descendant process{pid};
  char state = 0;
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  fields >> state >> process.parent;
  constexpr int kFieldsBeforeMasks = 27;
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeMasks; ++field) fields >> skipped;
  std::uint64_t blocked = 0;
  std::uint64_t caught = 0;
  fields >> blocked >> process.ignored >> caught;
  process.handled = blocked | caught;
  process.ended = state == 'Z';
  return process;
}

std::vector<Descendant> descendants_of(pid_t ancestor) {
  std::multimap<pid_t, Descendant> children;
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry("/proc", ignored), end; entry != end;
       entry.increment(ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (const auto process = look_up_process(pid)) children.emplace(process->parent, *process);
  }
  std::vector<Descendant> found;
  for (std::size_t next = 0; next <= found.size(); ++next) {
    const pid_t parent = next == 0 ? ancestor : found[next - 1].pid;
    while (const auto child = children.extract(parent)) found.push_back(child.mapped());
  }
  return found;
}

std::vector<pid_t> ask_to_stop(pid_t command, int signal) {
  const std::optional<Descendant> root = look_up_process(command);
  if (!root) return {};
  // Parents come before their children.
  std::vector<Descendant> tree = descendants_of(command);
  tree.insert(tree.begin(), *root);
  std::map<pid_t, int> scripts;  // and their helpers: the signal that the script handles
  std::map<pid_t, int> asked;    // and by which signal
  std::vector<pid_t> handlers;
  for (const Descendant& process : tree) {
    const bool python = runs_python(process.pid);
    const bool helper = python && scripts.contains(process.parent);
    const bool terminates =
        signal != SIGUSR1 && (process.handles(SIGTERM) || process.ignores(signal));
    int sent = terminates ? SIGTERM : signal;
    if (helper) sent = scripts.at(process.parent);
    if (helper || (python && process.handles(sent))) scripts[process.pid] = sent;
    if (helper && sent != SIGINT) continue;
    asked[process.pid] = sent;
    if (process.handles(sent) && process.pid != command) handlers.push_back(process.pid);
  }
  for (const auto& [pid, sent] : asked) ::kill(pid, sent);
  return handlers;
}

bool a_script_handles(int signal) {
  return std::ranges::any_of(descendants_of(::getpid()), [&](const Descendant& process) {
    return process.handles(signal) && runs_python(process.pid);
  });
}

int signal_descendants(int signal) {
  int alive = 0;
  for (const Descendant& process : descendants_of(::getpid())) {
    // One that looks ended may still have threads.
    if (::kill(process.pid, signal) == 0 && !process.ended) ++alive;
  }
  return alive;
}

int run_with_watchdog(const std::function<int(const std::function<bool()>&)>& body,
                      Seconds timeout) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGCHLD}) sigaddset(&signals, signal);
  if (under_nohup()) sigdelset(&signals, SIGHUP);
  std::signal(SIGCHLD, SIG_DFL);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  const pid_t watchdog = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) fail_errno("cannot start a process");
  if (child > 0) return run_watchdog(child, signals, timeout);
  ::setsid();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  // So that it notices even if it has been stopped.
  ::prctl(PR_SET_PDEATHSIG, SIGCONT);
  return body([watchdog] { return ::getppid() == watchdog; });
}

}  // namespace paceline
