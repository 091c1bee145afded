#include "common/program/program.h"

#include <malloc.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include <csignal>
#include <cstring>

#include "common/base/error.h"
#include "common/program/checkpoint_options.h"
#include "common/program/console.h"
#include "common/program/job_news.h"
#include "common/program/member_config.h"
#include "common/program/remarks.h"

namespace paceline {
namespace {

void prepare_process() {
  // Both then become errors that can be reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  // Each received chunk is a fresh allocation. By default glibc hands those pages back to the
  // kernel after every step, and faults them in again in the next.
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
  ::mallopt(M_TOP_PAD, 64 << 20);  // with less, a thread's empty heaps are unmapped all the same
  ::mallopt(M_MMAP_THRESHOLD, 1 << 20);
}

}  // namespace

int exit_status_for(const std::exception& error) {
  if (const auto* stop = dynamic_cast<const Interrupted*>(&error)) {
    return kExitSignalBase + stop->signal;
  }
  if (dynamic_cast<const UsageError*>(&error) != nullptr) return kExitUsage;
  if (dynamic_cast<const CannotResume*>(&error) != nullptr) return kExitCannotResume;
  return dynamic_cast<const JobStopped*>(&error) != nullptr ? kExitJobStopped : kExitFailure;
}

int run_program(const std::function<int()>& body) {
  prepare_process();
  try {
    const int status = body();
    await_remarks();
    return status;
  } catch (const JobOver& over) {
    inform(over.what());
    return 0;
  } catch (const std::exception& error) {
    if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
      tell_launcher({JobNews::Kind::kTransient});
    print_error(explain(error));
    return exit_status_for(error);
  }
}

void print_error(std::string_view message) {
  if (environment_variable(kMarkErrorsVariable).empty()) {
    inform(fmt::format("error: {}", message));
    return;
  }
  std::string marked(1, kErrorMark);
  for (const char letter : printable_lines(message)) {
    marked += letter;
    if (letter == '\n') marked += kErrorMark;
  }
  await_remarks();
  write_fully(STDERR_FILENO, marked + "\n");
}

void print_to_log(std::string_view line) {
  const bool marked = !environment_variable(kMarkErrorsVariable).empty();
  write_remark(fmt::format("{}{}\n", std::string(marked ? 1 : 0, kAsideMark), printable(line)));
}

Interrupted::Interrupted(int number) : Error(describe_interruption(number)), signal(number) {}

bool under_nohup() {
  struct sigaction action {};
  return ::sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

std::filesystem::path program_directory() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

SignalQueue::SignalQueue(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) {
    if (signal != SIGHUP || !under_nohup()) sigaddset(&set, signal);
  }
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  fd_ = FileDescriptor(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!fd_) fail_errno("cannot watch for signals");
}

int SignalQueue::take() {
  signalfd_siginfo info{};
  return ::read(fd_.get(), &info, sizeof(info)) > 0 ? static_cast<int>(info.ssi_signo) : 0;
}

std::string signal_name(int signal) {
  const char* name = ::sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

std::string describe_interruption(int signal) { return "interrupted by " + signal_name(signal); }

}  // namespace paceline
