#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "common/base/wakeup.h"

namespace paceline {

// Carries items from any thread to one that polls.
template <typename Item>
class Mailbox {
 public:
  void post(Item item) {
    {
      const std::lock_guard lock(mutex_);
      items_.push_back(std::move(item));
    }
    wakeup_->signal();
  }

  // All items, oldest first. Also clears the wakeup.
  std::vector<Item> take() {
    wakeup_->clear();
    const std::lock_guard lock(mutex_);
    return std::exchange(items_, {});
  }

  const std::shared_ptr<Wakeup>& wakeup() const { return wakeup_; }

 private:
  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::mutex mutex_;
  std::vector<Item> items_;
};

}  // namespace paceline
