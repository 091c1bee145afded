#pragma once

// What the main function of every Paceline program shares.

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "common/base/error_types.h"
#include "common/base/file_descriptor.h"

namespace paceline {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;
inline constexpr int kExitJobStopped = 3;    // because of another member
inline constexpr int kExitCannotResume = 4;  // a restart would meet the same
inline constexpr int kExitSignalBase = 128;

// The launcher sets this variable. Each line of an error then starts with the mark, so that the
// launcher can show one cause in place of every member's account of it.
inline constexpr const char* kMarkErrorsVariable = "PACELINE_MARK_ERRORS";
inline constexpr char kErrorMark = '\x02';
// Starts a line that the launcher logs but does not show.
inline constexpr char kAsideMark = '\x03';

// The process was told to stop.
class Interrupted : public Error {
 public:
  explicit Interrupted(int number);

  int signal;
};

int exit_status_for(const std::exception& error);

// Prepares the process for many sockets and large messages, and runs `body`. An exception becomes
// one message and an exit status.
int run_program(const std::function<int()>& body);

void print_error(std::string_view message);

// A line that under the launcher goes only to this member's log.
void print_to_log(std::string_view line);

// The folder that holds the running program.
std::filesystem::path program_directory();

// Whether SIGHUP is ignored, so that the process is meant to outlive its terminal.
bool under_nohup();

// Turns signals into a readable descriptor. Must be made before any thread, which inherits the
// blocking of those signals. Under nohup it leaves SIGHUP ignored.
class SignalQueue {
 public:
  explicit SignalQueue(std::initializer_list<int> signals);

  int fd() const { return fd_.get(); }

  // The next signal, or 0.
  int take();

 private:
  FileDescriptor fd_;
};

// Such as "interrupted by SIGINT".
std::string describe_interruption(int signal);

// Such as "SIGKILL".
std::string signal_name(int signal);

}  // namespace paceline
