#include "launcher/process/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <sstream>
#include <utility>

#include "common/base/error.h"
#include "common/program/program.h"

namespace paceline {
namespace {

struct Pipe {
  FileDescriptor reader;
  FileDescriptor writer;
};

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail_errno("cannot create a pipe");
  return {FileDescriptor(ends[0]), FileDescriptor(ends[1])};
}

std::vector<std::string> environment_of(const Command& command) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    if (!command.variables.contains(name) && !command.unset.contains(name)) entries.push_back(text);
  }
  for (const auto& [name, value] : command.variables) entries.push_back(name + "=" + value);
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Between fork and exec, with all signals blocked.
bool prepare_child(pid_t parent, const Pipe& input, const Pipe& output, const Pipe& errors,
                   const Command& command) {
  for (int number = 1; number < NSIG; ++number) std::signal(number, SIG_DFL);
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int number : command.blocked_signals) sigaddset(&blocked, number);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) {
    if (!command.ignores_interrupts) break;
    // A shell forgets the mask, and mpirun the disposition.
    std::signal(number, SIG_IGN);
    sigaddset(&blocked, number);
  }
  const int source =
      command.takes_input ? input.reader.get() : ::open("/dev/null", O_RDONLY | O_CLOEXEC);
  return ::setpgid(0, 0) == 0 && ::prctl(PR_SET_PDEATHSIG, command.orphan_signal) == 0 &&
         ::getppid() == parent && ::dup2(source, STDIN_FILENO) >= 0 &&
         ::dup2(output.writer.get(), STDOUT_FILENO) >= 0 &&
         ::dup2(errors.writer.get(), STDERR_FILENO) >= 0 &&
         (command.inherited_fd < 0 || ::fcntl(command.inherited_fd, F_SETFD, 0) == 0) &&
         ::sigprocmask(SIG_SETMASK, &blocked, nullptr) == 0;
}

bool is_runnable(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

}  // namespace

std::string Exit::describe() const {
  return signal != 0 ? "was killed by " + signal_name(signal)
                     : fmt::format("exited with status {}", status);
}

Child::Child(const Command& command) {
  std::vector<std::string> words = command.arguments;
  words.insert(words.begin(), command.program);
  std::vector<std::string> entries = environment_of(command);
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(entries);
  Pipe in = command.takes_input ? make_pipe() : Pipe();
  Pipe out = make_pipe();
  Pipe err = make_pipe();
  Pipe report = make_pipe();  // closes on exec, or carries errno

  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::sigprocmask(SIG_SETMASK, &all, &before);
  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ == 0) {
    if (prepare_child(parent, in, out, err, command)) {
      ::execve(arguments.front(), arguments.data(), environment.data());
    }
    const int reason = errno;
    ::_exit(::write(report.writer.get(), &reason, sizeof(reason)) > 0 ? 127 : 126);
  }
  int reason = errno;
  report.writer = {};
  const bool failed = pid_ < 0 || ::read(report.reader.get(), &reason, sizeof(reason)) > 0;
  if (failed && pid_ > 0) ::waitpid(pid_, nullptr, 0);
  ::sigprocmask(SIG_SETMASK, &before, nullptr);
  if (failed) {
    errno = reason;
    fail_errno("cannot run {}", command.program.string());
  }
  input = std::move(in.writer);
  output = std::move(out.reader);
  errors = std::move(err.reader);
}

Child::~Child() {
  if (!running()) return;
  signal(SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Child::signal(int number) const {
  // The child itself may have moved to another group.
  if (running() && ::kill(-pid_, number) != 0) ::kill(pid_, number);
}

bool Child::stopped() const {
  siginfo_t info{};
  return running() && ::waitid(P_PID, pid_, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid != 0;
}

std::optional<Exit> Child::reap() {
  siginfo_t info{};
  // Left a zombie for now, so that its number cannot pass to another process before the kill.
  if (!running() || ::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
      info.si_pid == 0) {
    return std::nullopt;
  }
  signal(SIGKILL);
  ::waitpid(std::exchange(pid_, -1), nullptr, 0);
  if (info.si_code == CLD_EXITED) return Exit{info.si_status, 0};
  return Exit{kExitSignalBase + info.si_status, info.si_status};
}

std::filesystem::path find_program(const std::string& name, const std::string& search_path) {
  std::vector<std::filesystem::path> candidates;
  if (name.find('/') == std::string::npos) {
    if (name.starts_with("paceline")) candidates.push_back(program_directory() / name);
    std::istringstream folders(search_path);
    for (std::string folder; std::getline(folders, folder, ':');) {
      candidates.push_back(std::filesystem::path(folder) / name);
    }
  }
  candidates.emplace_back(name);
  for (const auto& candidate : candidates) {
    if (is_runnable(candidate)) return candidate;
  }
  std::error_code ignored;
  if (std::filesystem::exists(name, ignored)) fail("'{}' is not an executable file", name);
  fail("cannot find the program '{}'", name);
}

void exec_program(const std::string& program, std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), find_program(program));
  ::execv(arguments.front().c_str(), pointers_to(arguments).data());
  fail_errno("cannot run {}", arguments.front());
}

}  // namespace paceline
