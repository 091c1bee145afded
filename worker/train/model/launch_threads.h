#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <vector>

#include "common/base/task_thread.h"

namespace paceline {

// A thread for each device to queue its work from, since one thread cannot keep many GPUs fed. The
// caller's own thread serves the first.
class LaunchThreads {
 public:
  // Unless `parallel`, the caller's thread serves them all.
  LaunchThreads(std::size_t devices, bool parallel)
      : devices_(devices), threads_(parallel ? devices - 1 : 0) {}

  // Calls `work` with each device's index, and waits for all. Throws the first device's exception
  // of those that had one.
  void for_each(const std::function<void(std::size_t)>& work) {
    std::vector<std::future<void>> results;
    std::vector<std::shared_ptr<std::packaged_task<void()>>> own;
    for (std::size_t index = 0; index < devices_; ++index) {
      auto task = std::make_shared<std::packaged_task<void()>>([&work, index] { work(index); });
      results.push_back(task->get_future());
      if (index == 0 || threads_.empty()) {
        own.push_back(task);
      } else {
        threads_[index - 1].post(0, [task] { (*task)(); });
      }
    }
    for (const auto& task : own) (*task)();
    for (const auto& result : results) result.wait();
    for (auto& result : results) result.get();
  }

 private:
  std::size_t devices_;
  std::vector<TaskThread> threads_;
};

}  // namespace paceline
