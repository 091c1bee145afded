#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace paceline {

// Makes results number 0 to `count` - 1 on several threads, and gives them out in order. It works
// only a few ahead of the taker.
template <typename Result>
class OrderedPool {
 public:
  using Maker = std::function<Result(std::uint64_t number)>;

  // Each maker gets a thread.
  OrderedPool(std::uint64_t count, std::vector<Maker> makers)
      : count_(count), places_(kAheadPerThread * makers.size()) {
    for (Maker& maker : makers) {
      threads_.emplace_back(
          [this, make = std::move(maker)](const std::stop_token& stop) { work(make, stop); });
    }
  }

  // Waits for the next result, or throws what its maker threw.
  Result take() {
    std::unique_lock lock(mutex_);
    Place& next = places_[taken_ % places_.size()];
    made_.wait(lock, [&] { return next.result || next.error; });
    Place place = std::exchange(next, {});
    ++taken_;
    has_room_.notify_one();
    if (place.error) std::rethrow_exception(place.error);
    return *std::move(place.result);
  }

 private:
  static constexpr std::size_t kAheadPerThread = 16;

  struct Place {
    std::optional<Result> result;
    std::exception_ptr error;
  };

  void work(const Maker& make, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (has_room_.wait(lock, stop, [&] { return begun_ < taken_ + places_.size(); }) &&
           !stop.stop_requested() && begun_ < count_) {
      const std::uint64_t number = begun_++;
      lock.unlock();
      Place place;
      try {
        place.result = make(number);
      } catch (...) {
        place.error = std::current_exception();
      }
      lock.lock();
      places_[number % places_.size()] = std::move(place);
      if (number == taken_) made_.notify_one();
    }
  }

  const std::uint64_t count_;
  std::mutex mutex_;
  std::condition_variable made_;
  std::condition_variable_any has_room_;
  std::vector<Place> places_;
  std::uint64_t begun_ = 0;
  std::uint64_t taken_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they end first
};

}  // namespace paceline
