#pragma once

#include <functional>
#include <map>
#include <utility>

#include "launcher/process/event_loop.h"

namespace paceline {

// Actions that are due some time from now, by the loop's clock.
class Timers {
 public:
  explicit Timers(const EventLoop& loop) : loop_(&loop) {}

  void after(Seconds delay, std::function<void()> action) {
    actions_.emplace(loop_->now() + delay, std::move(action));
  }

  // Runs those that are due, which may set more.
  void run_due() {
    while (!actions_.empty() && actions_.begin()->first <= loop_->now())
      actions_.extract(actions_.begin()).mapped()();
  }

 private:
  const EventLoop* loop_;
  std::multimap<Seconds, std::function<void()>> actions_;
};

}  // namespace paceline
