#include "common/base/thread_team.h"

#include <algorithm>
#include <utility>

namespace paceline {

ThreadTeam::ThreadTeam(int threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread](const std::stop_token& stop) {
      std::unique_lock lock(mutex_);
      while (offered_.wait(lock, stop, [this] { return started_ < turns_; })) {
        take_turns(lock, thread);
      }
    });
  }
}

void ThreadTeam::run(std::size_t turns, std::size_t bytes, const Body& body) {
  // Less is done before another thread has woken.
  constexpr std::size_t kBytesForAThread = std::size_t{256} << 10;
  const std::size_t threads = std::min({turns, helpers_.size() + 1, bytes / kBytesForAThread});
  if (threads <= 1) {
    for (std::size_t turn = 0; turn < turns; ++turn) body(turn, 0);
    return;
  }
  std::unique_lock lock(mutex_);
  body_ = &body;
  turns_ = turns;
  started_ = finished_ = 0;
  for (std::size_t woken = 1; woken < threads; ++woken) offered_.notify_one();
  take_turns(lock, 0);
  done_.wait(lock, [this] { return finished_ == turns_; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadTeam::take_turns(std::unique_lock<std::mutex>& lock, int thread) {
  while (started_ < turns_) {
    const std::size_t turn = started_++;
    const Body& body = *body_;
    std::exception_ptr failure;
    lock.unlock();
    try {
      body(turn, thread);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure && (!failure_ || turn < failed_turn_)) {
      failure_ = std::move(failure);
      failed_turn_ = turn;
    }
    if (++finished_ == turns_) done_.notify_one();
  }
}

}  // namespace paceline
