#pragma once

#include <cstddef>
#include <deque>
#include <functional>

#include "worker/kvstore/position/batch_assigner.h"
#include "worker/train/input/feed.h"
#include "worker/train/model/model.h"

namespace paceline {

// A batch that the devices take at once. A step has several if its share does not fit in one.
struct PlannedPass {
  GlobalBatch batch;
  Range positions;
  PassRole role;
};

// Keeps the feed working on the passes that come next. The arguments outlive it.
class PassQueue {
 public:
  PassQueue(BatchAssigner& assigner, Feed* feed, int batch)
      : assigner_(&assigner), feed_(feed), batch_(batch) {}

  // Tops the feed up, and returns the next pass. Null if the assigner has nothing.
  const PlannedPass* peek();

  // Waits for the samples of that pass, and lends them to `use`.
  void take(const std::function<void(const BatchView&)>& use);

  // Forgets all that was assigned.
  void drop();

 private:
  BatchAssigner* assigner_;
  Feed* feed_;
  std::uint64_t batch_;
  std::deque<PlannedPass> passes_;
  std::size_t requested_ = 0;  // how many of those, from the front
  std::size_t unwanted_ = 0;   // requests before them
};

}  // namespace paceline
