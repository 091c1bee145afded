#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "worker/kvstore/staging/key_call.h"
#include "worker/kvstore/whole_step.h"

namespace paceline {

// The whole steps that have pushes and no commit yet: which of them a call joins or waits for, and
// which calls could never end. That depends only on the order of the calls, so workers that make
// the same calls have the same steps. For one thread at a time.
class OpenSteps {
 public:
  struct Admission {
    std::optional<WholeStep> ended;  // the store's own step, which the caller must commit first
    std::optional<WholeStep> step;   // whose commit the call needs
    bool joins = false;              // otherwise it only comes after a push of that step
  };

  // `commit_own` is for WholeStep::demand.
  explicit OpenSteps(std::function<void(const WholeStep::State&)> commit_own)
      : commit_own_(std::move(commit_own)) {}

  // Throws Error, and changes nothing, if the call would wait for ever.
  Admission admit(std::span<const KeyCall> calls, const std::optional<WholeStep>& named);

  // Throws Error if the step has been committed, or is another store's.
  void claim(const WholeStep& step) const;
  void close(const WholeStep& step);

  const std::optional<WholeStep>& own() const { return own_; }
  const std::vector<WholeStep>& named() const { return named_; }

 private:
  struct Use {
    WholeStep step;
    std::size_t calls = 0;
  };

  std::function<void(const WholeStep::State&)> commit_own_;
  std::optional<WholeStep> own_;
  std::vector<WholeStep> named_;
  std::unordered_map<std::uint32_t, Use> keys_;
};

}  // namespace paceline
