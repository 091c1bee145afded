#pragma once

#include <atomic>
#include <csignal>
#include <mutex>
#include <string>
#include <thread>

#include "common/base/wakeup.h"
#include "common/program/program.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {

// On Ctrl-C or SIGTERM, asks the job to stop with a last checkpoint, and ends the process when it
// has. A second signal, or the end of the time allowed, ends it at once, however long the step
// under way would take. Must be made before any other thread.
class InterruptWatcher {
 public:
  InterruptWatcher() : thread_([this] { watch(); }) {}
  InterruptWatcher(const InterruptWatcher&) = delete;
  InterruptWatcher& operator=(const InterruptWatcher&) = delete;
  ~InterruptWatcher();

  // Names the store to stop, while it lives. Its end never returns after an interrupt, so the
  // error that the stop causes is not reported a second time.
  class Guard {
   public:
    Guard(InterruptWatcher& watcher, KVStore& store) : watcher_(&watcher) { watcher.set(&store); }
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { watcher_->set(nullptr); }

   private:
    InterruptWatcher* watcher_;
  };

 private:
  void set(KVStore* store);
  void watch();
  // Returns the error that the job ended with, if any.
  std::string stop(int signal);

  SignalQueue signals_{SIGINT, SIGTERM, SIGHUP, SIGUSR1};
  Wakeup wakeup_;
  std::atomic<bool> closing_ = false;
  std::mutex mutex_;
  KVStore* store_ = nullptr;
  std::thread thread_;
};

}  // namespace paceline
