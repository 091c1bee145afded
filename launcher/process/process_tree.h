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
  bool ended = false;         // and not yet reaped
  std::uint64_t handled = 0;  // a bit for each signal that it catches or blocks, from 1 on

  bool handles(int signal) const { return ((handled >> (signal - 1)) & 1U) != 0; }
};

// Nothing if there is no such process.
std::optional<Descendant> look_up_process(pid_t pid);

std::vector<Descendant> descendants_of(pid_t ancestor);

// Asks a command to stop, by a signal to it and to all that it has started. A process that handles
// the signal keeps the copies of its own program that it has started, as a DataLoader does, since
// their death would fail it before it could save. SIGINT reaches all, as from a terminal.
//
// Returns the processes that will outlive the command: those that handle the signal, if the command
// is a wrapper that does not.
std::vector<pid_t> ask_to_stop(pid_t command, int signal);

// Returns how many of this process's were still alive.
int signal_descendants(int signal);

// Runs `body` in a child with a session of its own, and returns its status in both processes. Each
// adopts the orphans below it, so that whichever of the two is killed, the other can end them all.
// The child should look at `watchdog_alive` often, and is killed if a signal stops it for longer
// than `timeout`. Must be called before any thread is made.
int run_with_watchdog(const std::function<int(const std::function<bool()>& watchdog_alive)>& body,
                      Seconds timeout = Seconds::max());

}  // namespace paceline
