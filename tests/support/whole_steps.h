#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "worker/kvstore/exchange/step_squares.h"

namespace paceline::test {

// Takes one worker's whole steps through their two rounds, as a Pipeline does on its threads.
class WholeSteps {
 public:
  explicit WholeSteps(std::function<void(const Transfer&)> start) : start_(std::move(start)) {}

  // All slices of a key. The step before has been decided.
  void push(const KeyRequest& request, Buffers buffers, std::uint64_t elements) {
    buffers.squares = squares_.add(request, elements);
    for (std::uint32_t slice = 0; slice < count_slices(elements); ++slice) {
      const Transfer& push = pushes_.emplace_back(Transfer{request, buffers, slice});
      unheld_.insert(push.id());
      start_(first_round(push));
    }
  }

  void commit(const CommitOptions& options) {
    commit_ = options;
    decide_if_ready();
  }

  // Returns whether the slice's call is over, as is any that is in no step.
  bool on_finished(SliceId slice) {
    if (unheld_.erase(slice) == 0) return true;
    decide_if_ready();
    return false;
  }

  bool awaits_fate() const { return commit_.has_value(); }

  std::vector<StepFate> fates;

 private:
  void decide_if_ready() {
    if (!commit_ || !unheld_.empty()) return;
    fates.push_back(std::exchange(squares_, {}).decide(*commit_));
    commit_.reset();
    for (const Transfer& push : std::exchange(pushes_, {}))
      start_(second_round(push, fates.back()));
  }

  std::function<void(const Transfer&)> start_;
  StepSquares squares_;
  std::vector<Transfer> pushes_;
  std::set<SliceId> unheld_;
  std::optional<CommitOptions> commit_;
};

}  // namespace paceline::test
