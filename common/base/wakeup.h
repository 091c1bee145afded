#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <initializer_list>
#include <vector>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/file_descriptor.h"

namespace paceline {

// Lets any thread end another thread's poll.
class Wakeup {
 public:
  Wakeup() : fd_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!fd_) fail_errno("cannot create an event descriptor");
  }

  void signal() {
    if (!signalled_.exchange(true)) ::eventfd_write(fd_.get(), 1);
  }

  // The polling thread calls this before it looks for work.
  void clear() {
    eventfd_t ignored = 0;
    if (signalled_.load() && ::eventfd_read(fd_.get(), &ignored) == 0) signalled_.store(false);
  }

  int fd() const { return fd_.get(); }

 private:
  FileDescriptor fd_;
  std::atomic<bool> signalled_ = false;
};

// Returns when one of `descriptors` is readable, or after `timeout`.
inline void wait_readable(Seconds timeout, std::initializer_list<int> descriptors) {
  std::vector<pollfd> items;
  for (const int descriptor : descriptors) items.push_back({descriptor, POLLIN, 0});
  ::poll(items.data(), items.size(), static_cast<int>(timeout.count() * 1000));
}

}  // namespace paceline
