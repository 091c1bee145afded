#pragma once

// The core of a step that commits as a whole. Each of its pushes takes two rounds. In the first the
// servers hold the sums, and answer with their squares. All workers get the same answers, so each
// works out the same fate by itself, and asks for it in the second round.

#include <cstdint>
#include <map>
#include <memory>

#include "worker/kvstore/exchange/transfer.h"
#include "worker/kvstore/whole_step.h"

namespace paceline {

struct StepFate {
  double norm = 0;
  float factor = 1;  // for the gradients
  bool skipped = false;

  float factor_for(const Optimizer& optimizer) const {
    return takes_gradient(optimizer.rule) ? factor : 1;
  }
};

// The squares of one step's sums. For one thread at a time.
class StepSquares {
 public:
  // Room for one number for each chunk, zero at first. A key is added once.
  std::shared_ptr<double[]> add(const KeyRequest& push, std::uint64_t elements);

  // Once all have been filled in. They are added by key and chunk, whatever order they came in.
  StepFate decide(const CommitOptions& options) const;

 private:
  struct Key {
    UpdateRule rule = UpdateRule::kAssign;
    std::uint64_t chunks = 0;
    std::shared_ptr<double[]> squares;
  };

  std::map<std::uint32_t, Key> keys_;
};

// The two transfers that take the place of a push, whose buffers have room for the squares.
Transfer first_round(const Transfer& push);
Transfer second_round(const Transfer& push, const StepFate& fate);

}  // namespace paceline
