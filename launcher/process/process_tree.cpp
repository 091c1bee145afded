#include "launcher/process/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>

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
  fields >> blocked >> skipped >> caught;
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
  std::map<pid_t, std::filesystem::path> shields;  // the program whose copies each one keeps
  std::vector<pid_t> asked;
  std::vector<pid_t> outliving;
  for (const Descendant& process : tree) {
    std::error_code gone;
    const std::filesystem::path program =
        std::filesystem::read_symlink(fmt::format("/proc/{}/exe", process.pid), gone);
    const auto shield = shields.find(process.parent);
    const bool kept = signal != SIGINT && shield != shields.end() && shield->second == program;
    if (!gone && (kept || process.handles(signal))) shields[process.pid] = program;
    if (kept) continue;
    asked.push_back(process.pid);
    if (process.handles(signal) && !root->handles(signal)) outliving.push_back(process.pid);
  }
  for (const pid_t pid : asked) ::kill(pid, signal);
  return outliving;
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
