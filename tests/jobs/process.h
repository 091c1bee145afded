#pragma once

// Real processes, for tests of whole jobs. They listen on loopback only.

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "launcher/process/child.h"
#include "tests/support/temp_dir.h"
#include "tests/support/words.h"

namespace paceline::test {

// The path of one of the project's programs, or of the store probe.
std::string program(const std::string& name);

// That program with the words of `line`, and then `more`, which may hold spaces.
Words command_of(const std::string& name, const std::string& line, const Words& more = {});

// The store probe with the words of `line`.
Words probe(const std::string& line);

bool is_installed(const std::string& program);

struct Finished {
  int status = 0;
  std::string output;  // standard output and error together

  int count(const std::string& text) const;
};

// Killed on destruction if it still runs. Its waits throw shortly before CTest would give up.
class Process {
 public:
  // `command` starts with a path.
  explicit Process(const Words& command, std::map<std::string, std::string> variables = {});

  void await_output(const std::string& text);
  // Nothing if it still runs, a few milliseconds later.
  std::optional<Finished> poll();
  Finished finish();

  // As far as it has been read.
  const std::string& output() const { return output_; }
  pid_t pid() const { return child_.pid(); }

  // Its children, theirs, and so on.
  std::vector<pid_t> descendants() const;

  // The processes that this launcher started, by names such as "server 0".
  std::map<std::string, pid_t> members() const;

 private:
  bool read_some(int milliseconds);

  Child child_;
  std::string output_;
};

// Holds a store probe in its scenario "one-waits" or "soak" for as long as a test needs the job.
class Gate {
 public:
  const std::filesystem::path& path() const { return path_; }  // for PROBE_GATE
  std::string launcher_option() const { return " --env PROBE_GATE=" + path_.string(); }
  void open() const;

 private:
  TempDir folder_;
  std::filesystem::path path_ = folder_ / "open";
};

pid_t parent_of(pid_t pid);

// Whether the process has ended, or does before a job's default timeout is over.
bool ends_soon(pid_t pid);

// Does as Ctrl-Z, and returns once the process has stopped. It is a child of ours.
void suspend(pid_t pid);

// For a job that is given a short time on purpose, which on a loaded machine may be too short for
// its healthy parts too. Runs `job` with `seconds`, and then with four and sixteen times as many,
// until the result shows that they were `enough`. Returns the last result and its seconds.
template <typename Job, typename Test>
auto with_enough_time(double seconds, Job job, Test enough) {
  for (int longer = 2;; --longer, seconds *= 4) {
    auto result = job(seconds);
    if (longer == 0 || enough(result)) return std::pair(std::move(result), seconds);
  }
}

// For `with_enough_time`.
inline auto prints(const std::string& text) {
  return [text](const Finished& finished) { return finished.count(text) > 0; };
}

// A port that nothing else will be given while this lives, though a program may listen on it.
class ReservedPort {
 public:
  ReservedPort();
  const std::string& number() const { return number_; }

 private:
  FileDescriptor socket_;
  std::string number_;
};

}  // namespace paceline::test
