#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace paceline {

// Bounds staleness by delaying the start of batches. A worker reads the weights after its permit,
// and all its pushes are applied before it asks again. So only batches that overlap its own can
// come between its read and its push, and those are what is counted.
class StalenessGate {
 public:
  // Ends the worker's batch, if any, and queues it for the next.
  void ask(int worker, std::uint64_t bound) {
    remove(worker);
    waiting_.push_back({worker, bound});
  }

  void remove(int worker) {
    room_.erase(worker);
    std::erase_if(waiting_, [&](const Request& request) { return request.worker == worker; });
  }

  // The worker that has waited longest, if its batch may begin now.
  std::optional<int> admit() {
    if (waiting_.empty() || room_.size() > waiting_.front().bound ||
        std::ranges::any_of(room_, [](const auto& entry) { return entry.second == 0; })) {
      return std::nullopt;
    }
    const Request request = waiting_.front();
    waiting_.pop_front();
    const std::uint64_t room = request.bound - room_.size();
    for (auto& entry : room_) --entry.second;
    room_[request.worker] = room;
    return request.worker;
  }

  bool holds(int worker) const {
    return std::ranges::count(waiting_, worker, &Request::worker) > 0;
  }
  bool has_admitted(int worker) const { return room_.contains(worker); }

  // Empties the queue, and returns who was in it.
  std::vector<int> turn_away() {
    std::vector<int> workers;
    for (const Request& request : std::exchange(waiting_, {})) workers.push_back(request.worker);
    return workers;
  }

 private:
  struct Request {
    int worker = 0;
    std::uint64_t bound = 0;
  };

  std::map<int, std::uint64_t> room_;  // by worker in a batch: how many more may overlap it
  std::deque<Request> waiting_;
};

}  // namespace paceline
