#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "proto/control.pb.h"

namespace paceline {

// The core of a worker's side of regrouping: which steps it may begin. For one thread at a time.
class StepGate {
 public:
  enum class Decision : std::uint8_t { kBegin, kWait, kRegroup };

  // With kBegin, the step has begun.
  Decision try_begin(std::uint64_t step) {
    if (regroup_step_ ? step >= *regroup_step_ : held_) {
      return regroup_step_ ? Decision::kRegroup : Decision::kWait;
    }
    next_ = std::max(next_, step + 1);
    return Decision::kBegin;
  }

  // Takes any order, and returns what to answer.
  std::optional<wire::ToScheduler> on_order(const wire::ToMember& order) {
    if (order.has_regroup()) regroup_step_ = order.regroup().step();
    if (order.has_terms()) *this = StepGate(order.terms().step());
    if (!order.has_hold()) return std::nullopt;
    held_ = true;
    wire::ToScheduler answer;
    answer.mutable_held()->set_number(order.hold().number());
    answer.mutable_held()->set_step(next_);
    return answer;
  }

  explicit StepGate(std::uint64_t next = 0) : next_(next) {}

 private:
  std::uint64_t next_;  // the first step that has not begun
  bool held_ = false;
  std::optional<std::uint64_t> regroup_step_;
};

}  // namespace paceline
