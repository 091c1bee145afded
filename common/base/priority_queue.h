#pragma once

#include <deque>
#include <functional>
#include <map>
#include <utility>

namespace paceline {

// Larger priorities first; first in, first out among equals.
template <typename Item>
class PriorityQueue {
 public:
  void push(int priority, Item item) { levels_[priority].push_back(std::move(item)); }
  bool empty() const { return levels_.empty(); }
  Item& top() { return levels_.begin()->second.front(); }

  void pop() {
    const auto level = levels_.begin();
    level->second.pop_front();
    if (level->second.empty()) levels_.erase(level);
  }

 private:
  std::map<int, std::deque<Item>, std::greater<>> levels_;
};

}  // namespace paceline
