#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <string>
#include <thread>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// A process that writes `line` to `pipes` every `period`, while this object lives and its maker
// does. It speaks for a suspended launcher, so that agents can still tell that from a lost one.
class StandIn {
 public:
  StandIn(const std::vector<int>& pipes, const std::string& line, Seconds period) {
    const pid_t maker = ::getpid();
    pid_ = ::fork();
    if (pid_ != 0) return;
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (::getppid() == maker) {
      // A write of this size is whole or nothing, and a full pipe needs no more.
      for (const int pipe : pipes)
        [[maybe_unused]] const auto written = ::write(pipe, line.data(), line.size());
      std::this_thread::sleep_for(period);
    }
    ::_exit(0);
  }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) ::waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_ = -1;
};

}  // namespace paceline
