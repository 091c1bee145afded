#include "tests/jobs/process.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <fstream>
#include <thread>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "launcher/process/process_tree.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
constexpr Seconds kTimeout{280};

std::string variable_of(const std::string& pid, const std::string& name) {
  std::ifstream entries("/proc/" + pid + "/environ");
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry.starts_with(name + "=")) return entry.substr(name.size() + 1);
  }
  return "";
}

}  // namespace

std::string program(const std::string& name) {
  return name == "store-probe" ? PACELINE_STORE_PROBE : fs::path(PACELINE_PROGRAMS) / name;
}

Words command_of(const std::string& name, const std::string& line, const Words& more) {
  Words command = words(line, more);
  command.insert(command.begin(), program(name));
  return command;
}

Words probe(const std::string& line) { return command_of("store-probe", line); }

bool is_installed(const std::string& program) {
  try {
    return !find_program(program).empty();
  } catch (const Error&) {
    return false;
  }
}

int Finished::count(const std::string& text) const {
  int found = 0;
  for (auto at = output.find(text); at != std::string::npos; at = output.find(text, at + 1))
    ++found;
  return found;
}

Process::Process(const Words& command, std::map<std::string, std::string> variables)
    : child_({command.front(), {command.begin() + 1, command.end()}, std::move(variables)}) {}

bool Process::read_some(int milliseconds) {
  std::array<pollfd, 2> pipes{{{child_.output.get(), POLLIN, 0}, {child_.errors.get(), POLLIN, 0}}};
  ::poll(pipes.data(), pipes.size(), milliseconds);
  const std::size_t before = output_.size();
  for (FileDescriptor* pipe : {&child_.output, &child_.errors}) {
    if (pipes[pipe == &child_.output ? 0 : 1].revents == 0) continue;
    // All that a pipe holds, so that a line is never torn by one from the other.
    std::array<char, 65536> bytes;
    const ssize_t size = ::read(pipe->get(), bytes.data(), bytes.size());
    if (size > 0) output_.append(bytes.data(), size);
    if (size == 0) *pipe = {};
  }
  return output_.size() > before;
}

std::optional<Finished> Process::poll() {
  read_some(2);
  const std::optional<Exit> exit = child_.reap();
  if (!exit) return std::nullopt;
  while (read_some(0)) continue;
  return Finished{exit->status, output_};
}

void Process::await_output(const std::string& text) {
  for (const Time end = Clock::now() + kTimeout; output_.find(text) == std::string::npos;) {
    const bool open = child_.output || child_.errors;
    if (!open || Clock::now() > end) fail("'{}' never came; the output was:\n{}", text, output_);
    read_some(100);
  }
}

Finished Process::finish() {
  for (const Time end = Clock::now() + kTimeout; Clock::now() < end;) {
    if (const auto finished = poll()) return *finished;
  }
  fail("the process hangs; its output was:\n{}", output_);
}

void Gate::open() const { std::ofstream(path_).close(); }

pid_t parent_of(pid_t pid) { return look_up_process(pid).value_or(Descendant()).parent; }

std::vector<pid_t> Process::descendants() const {
  std::vector<pid_t> found;
  for (const Descendant& process : descendants_of(pid())) found.push_back(process.pid);
  return found;
}

std::map<std::string, pid_t> Process::members() const {
  std::map<std::string, pid_t> found;
  for (const pid_t pid : descendants()) {
    const std::string role = variable_of(std::to_string(pid), "DMLC_ROLE");
    if (!role.empty()) found[role + " " + variable_of(std::to_string(pid), "PACELINE_RANK")] = pid;
  }
  return found;
}

bool ends_soon(pid_t pid) {
  for (const Time end = Clock::now() + Seconds(25); Clock::now() < end;) {
    const std::optional<Descendant> process = look_up_process(pid);
    if (!process || process->ended) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return false;
}

void suspend(pid_t pid) {
  siginfo_t info{};
  if (::kill(pid, SIGTSTP) != 0 || ::waitid(P_PID, pid, &info, WSTOPPED | WEXITED | WNOWAIT) != 0)
    fail_errno("cannot suspend process {}", pid);
}

ReservedPort::ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  const int on = 1;
  const sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    fail_errno("cannot reserve a port");
  }
  number_ = std::to_string(bound_endpoint(socket_).port);
}

}  // namespace paceline::test
