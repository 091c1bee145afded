#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "common/protocol/packet.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

// One chunk's summed gradients that wait for the fate of their step. They change only as the log
// says, and so outlast a worker that is dropped: the copies of a shard hear of that at different
// places in the log. The next worker of that rank then replaces what was left.
class HeldSums {
 public:
  // In sync mode there is one sum, and otherwise one for each worker.
  static std::uint32_t holder(bool async, int worker) { return async ? worker + 1 : 0; }

  // An empty one stands for a round in which no push had weight.
  void put(std::uint32_t holder, Payload sum) {
    sums_.erase(holder);
    if (!sum.values.empty()) sums_.emplace(holder, std::move(sum));
  }

  Payload take(std::uint32_t holder) {
    auto found = sums_.extract(holder);
    return found ? std::move(found.mapped()) : Payload();
  }

  bool has(std::uint32_t holder) const { return sums_.contains(holder); }

  double squares(std::uint32_t holder) const {
    return has(holder) ? sum_of_squares(sums_.at(holder).values) : 0;
  }

  const std::map<std::uint32_t, Payload>& by_holder() const { return sums_; }

 private:
  std::map<std::uint32_t, Payload> sums_;
};

}  // namespace paceline
