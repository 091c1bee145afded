#pragma once

// Everything that a process has started, in whatever group or session.

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

struct Descendant {
  pid_t pid = 0;
  pid_t parent = 0;
  bool ended = false;  // and not yet reaped
  // A bit for each signal, from 1 on. It handles those that it catches or blocks.
  std::uint64_t handled = 0;
  std::uint64_t ignored = 0;

  bool handles(int signal) const { return ((handled >> (signal - 1)) & 1U) != 0; }
  bool ignores(int signal) const { return ((ignored >> (signal - 1)) & 1U) != 0; }
};

// Nothing if there is no such process.
std::optional<Descendant> look_up_process(pid_t pid);

std::vector<Descendant> descendants_of(pid_t ancestor);

// Asks a command to stop, by a signal to it and to all that it has started. In place of SIGINT or
// SIGHUP, SIGTERM goes to a process that is ready for that, or deaf to the other. A Python script
// that handles its signal keeps the Pythons that it has started, as a DataLoader does, since their
// death would fail it before it could save. They share only SIGINT, as they would in a terminal.
//
// Returns the descendants that handle their signal. They may outlive a command that wraps them.
std::vector<pid_t> ask_to_stop(pid_t command, int signal);

// Whether a Python script that this process has started handles that signal.
bool a_script_handles(int signal);

// Returns how many of this process's were still alive.
int signal_descendants(int signal);

// Runs `body` in a child with a session of its own, and returns its status in both processes. Each
// adopts the orphans below it, so that whichever of the two is killed, the other can end them all.
// The child should look at `watchdog_alive` often, and is killed if a signal stops it for longer
// than `timeout`. Must be called before any thread is made.
int run_with_watchdog(const std::function<int(const std::function<bool()>& watchdog_alive)>& body,
                      Seconds timeout = Seconds::max());

}  // namespace paceline
