#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "common/base/priority_queue.h"

namespace paceline {

// Runs tasks, which must not throw, one at a time and the most urgent first. Any thread may post.
class TaskThread {
 public:
  TaskThread() : thread_([this] { run(); }) {}
  TaskThread(const TaskThread&) = delete;
  TaskThread& operator=(const TaskThread&) = delete;
  ~TaskThread() { stop(); }

  void post(int priority, std::function<void()> task) {
    {
      const std::lock_guard lock(mutex_);
      tasks_.push(priority, std::move(task));
    }
    changed_.notify_one();
  }

  // Waits for the running task. No other will run.
  void stop() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

 private:
  void run() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
      if (stopping_) return;
      std::function<void()> task = std::move(tasks_.top());
      tasks_.pop();
      lock.unlock();
      std::exchange(task, nullptr)();  // what it holds is destroyed outside the lock too
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  PriorityQueue<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace paceline
