#pragma once

// Everything that a process has started, in whatever group or session.

#include <sys/types.h>

#include <functional>
#include <optional>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

struct Descendant {
  pid_t pid = 0;
  pid_t parent = 0;
  bool ended = false;  // and not yet reaped
};

// Nothing if there is no such process.
std::optional<Descendant> look_up_process(pid_t pid);

std::vector<Descendant> descendants_of(pid_t ancestor);

// Returns how many of this process's were still alive.
int signal_descendants(int signal);

// Runs `body` in a child with a session of its own, and returns its status in both processes. Each
// adopts the orphans below it, so that whichever of the two is killed, the other can end them all.
// The child should look at `watchdog_alive` often, and is killed if a signal stops it for longer
// than `timeout`. Must be called before any thread is made.
int run_with_watchdog(const std::function<int(const std::function<bool()>& watchdog_alive)>& body,
                      Seconds timeout = Seconds::max());

}  // namespace paceline
