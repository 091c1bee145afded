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

// A process that writes `line` to `pipes` every `period`, while this object lives and its parent
// does. It speaks for a suspended launcher, so that agents can still tell that from a lost one.
class HeartbeatProxy {
 public:
  HeartbeatProxy(const std::vector<int>& pipes, const std::string& line, Seconds period) {
    const pid_t parent = ::getpid();
    pid_ = ::fork();
    if (pid_ != 0) return;
    ::setsid();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (::getppid() == parent) {
      // A write of this size is whole or nothing, and a full pipe needs no more.
      for (const int pipe : pipes)
        [[maybe_unused]] const auto written = ::write(pipe, line.data(), line.size());
      std::this_thread::sleep_for(period);
    }
    ::_exit(0);
  }
  HeartbeatProxy(const HeartbeatProxy&) = delete;
  HeartbeatProxy& operator=(const HeartbeatProxy&) = delete;
  ~HeartbeatProxy() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) ::waitpid(pid_, nullptr, 0);
  }

 private:
  pid_t pid_ = -1;
};

}  // namespace paceline
