#include "worker/selftest/table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/mapping.h"
#include "common/program/console.h"
#include "common/program/program.h"

namespace paceline::selftest {
namespace {

void print_line(const std::string& line) { write_output(line + "\n"); }

void print_object(const Json& object) { print_line(to_line(object)); }

void print_columns(std::string_view result, std::string_view group, std::string_view type,
                   std::string_view name, std::string detail) {
  std::ranges::replace(detail, '\n', ' ');
  print_line(fmt::format("{:8} {:6} {:8} {:60} {}", result, group, type, name, detail));
}

// In memory that the parent shares with its children.
struct TableState {
  bool opened = false;  // some child has opened the devices
  std::size_t next = 0;
  std::array<int, 4> counts{};  // of the rows with each status
};

class ResultTable {
 public:
  ResultTable(const Options& options, const std::vector<Check>& checks)
      : options_(&options), checks_(&checks) {}

  // After an exception it exits, and so destroys no device, which could hang after a fault.
  void run_here() {
    TestDevices tested(*options_);
    if (run_checks(tested)) return;
    if (progress_->opened) finish();
    ::_exit(kExitFailure);
  }

  // Returns false if the devices cannot be opened.
  bool run_in_children() {
    while (!done()) {
      const int status = run_child();
      if (status == 0) continue;
      if (!progress_->opened) {
        if (WIFEXITED(status)) return false;
        fail("cannot open the devices: {}", cause_of(status));
      }
      // A sanitizer reports its findings through the exit status of a child that has finished.
      if (done()) fail("after the last check {}", cause_of(status));
      finish_row({Outcome::kFailed, cause_of(status)});
    }
    return true;
  }

  // Prints the last line, and returns the exit status.
  int finish() const {
    const auto [passed, failed, skipped, fell_back] = progress_->counts;
    if (options_->json) {
      print_object(
          {{"passed", passed}, {"failed", failed}, {"skipped", skipped}, {"fell_back", fell_back}});
    } else {
      print_line(fmt::format("\n{} passed, {} failed, {} skipped, {} fell back", passed, failed,
                             skipped, fell_back));
    }
    return failed == 0 && passed + fell_back > 0 ? 0 : kExitFailure;
  }

 private:
  bool done() const { return progress_->next == checks_->size(); }

  void print_heading(const std::vector<Device*>& opened) const {
    std::vector<std::string> devices;
    for (const Device* device : opened) devices.push_back(device->description());
    if (options_->json) return print_object({{"devices", devices}, {"checks", checks_->size()}});
    print_line(fmt::format("{}\n", fmt::join(devices, "\n")));
    print_columns("Result", "Group", "Type", "Check", "Largest relative error; method");
  }

  void finish_row(const Outcome& outcome) {
    ++progress_->counts[outcome.status];
    const Check& check = (*checks_)[progress_->next++];
    if (options_->brief && outcome.status == Outcome::kPassed) return;
    const char* status = std::array{"ok", "FAILED", "skipped", "fallback"}[outcome.status];
    if (!options_->json)
      return print_columns(status, check.group, name_of(check.type), check.name, outcome.detail);
    Json object{{"status", status},
                {"group", check.group},
                {"type", name_of(check.type)},
                {"name", check.name},
                {"detail", outcome.detail}};
    for (const auto& [name, figure] : outcome.figures) object[name] = figure;
    print_object(object);
  }

  // Goes on from the next check, and returns false at the first exception.
  bool run_checks(TestDevices& tested) {
    try {
      if (!progress_->opened) {
        ::alarm(options_->timeout_seconds);
        print_heading(tested.open(Tuning::kDeterministic));
        progress_->opened = true;
      }
      while (!done()) {
        ::alarm(options_->timeout_seconds);
        finish_row((*checks_)[progress_->next].run(tested));
      }
      return true;
    } catch (const std::exception& error) {
      if (progress_->opened) {
        finish_row({Outcome::kFailed, explain(error)});
      } else {
        print_error(explain(error));
      }
      return false;
    }
  }

  // Returns its wait status. The child destroys no device.
  int run_child() {
    std::fflush(stdout);
    const pid_t child = ::fork();
    if (child < 0) fail_errno("cannot start a process");
    if (child == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      TestDevices tested(*options_);
      run_checks(tested);
      ::_exit(progress_->opened ? 0 : kExitFailure);
    }
    int status = 0;
    while (::waitpid(child, &status, 0) < 0) {
      if (errno != EINTR) fail_errno("cannot wait for a process");
    }
    return status;
  }

  std::string cause_of(int status) const {
    if (!WIFSIGNALED(status)) return fmt::format("it exited with status {}", WEXITSTATUS(status));
    if (WTERMSIG(status) == SIGALRM)
      return fmt::format("no answer within {} s", options_->timeout_seconds);
    return "it crashed with " + signal_name(WTERMSIG(status));
  }

  const Options* options_;
  const std::vector<Check>* checks_;
  Mapping shared_ = Mapping::shared(make_shared_file(sizeof(TableState)));
  TableState* progress_ = new (shared_.bytes().data()) TableState;
};

}  // namespace

int run_table(const Options& options, const std::vector<Check>& checks) {
  ResultTable table(options, checks);
  if (options.one_process) {
    table.run_here();
  } else if (!table.run_in_children()) {
    return kExitFailure;
  }
  return table.finish();
}

}  // namespace paceline::selftest
