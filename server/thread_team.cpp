#include "server/thread_team.h"

#include <algorithm>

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

void ThreadTeam::run(std::size_t turns, const Body& body) {
  std::unique_lock lock(mutex_);
  body_ = &body;
  turns_ = turns;
  started_ = finished_ = 0;
  for (std::size_t i = 1; i < std::min(turns, helpers_.size() + 1); ++i) offered_.notify_one();
  take_turns(lock, 0);
  done_.wait(lock, [this] { return finished_ == turns_; });
}

void ThreadTeam::take_turns(std::unique_lock<std::mutex>& lock, int thread) {
  while (started_ < turns_) {
    const std::size_t turn = started_++;
    const Body& body = *body_;
    lock.unlock();
    body(turn, thread);
    lock.lock();
    if (++finished_ == turns_) done_.notify_one();
  }
}

int usual_server_threads(int cores, int local_workers, int local_servers) {
  // Updates are bound by memory, which about this many cores can saturate.
  constexpr int kMost = 8;
  const int for_servers = local_workers > 0 ? cores / 4 : cores;
  return std::clamp(for_servers / std::max(local_servers, 1), 1, kMost);
}

}  // namespace paceline
