#pragma once

#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace paceline {

// Runs the turns of a loop on several threads, the caller's among them. The others sleep in
// between, and the caller never waits for one that has not yet woken: they share their cores with
// workers, and may be kept from them for long.
class ThreadTeam {
 public:
  // Gets the turn, and the number of the thread, which is 0 for the caller.
  using Body = std::function<void(std::size_t turn, int thread)>;

  explicit ThreadTeam(int threads);

  int size() const { return static_cast<int>(helpers_.size()) + 1; }

  // How much work to collect for a `run`: it outweighs the wake-ups, and still fits the caches.
  std::size_t usual_bytes() const { return (helpers_.size() + 1) << 20; }

  // Turns start in order. Returns when all are done, or throws what the earliest to fail threw;
  // later ones may have run too. `bytes` is about how much they read in all. For one caller at a
  // time.
  void run(std::size_t turns, std::size_t bytes, const Body& body);

 private:
  void take_turns(std::unique_lock<std::mutex>& lock, int thread);

  std::mutex mutex_;
  std::condition_variable_any offered_;
  std::condition_variable done_;
  const Body* body_ = nullptr;
  std::size_t turns_ = 0;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  std::exception_ptr failure_;
  std::size_t failed_turn_ = 0;
  std::vector<std::jthread> helpers_;  // last, so that they end first
};

}  // namespace paceline
