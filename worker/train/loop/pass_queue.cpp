#include "worker/train/loop/pass_queue.h"

#include <utility>

namespace paceline {

const PlannedPass* PassQueue::peek() {
  for (; unwanted_ > 0; --unwanted_) feed_->take([](const BatchView&) {});
  for (; requested_ < Feed::kDepth; ++requested_) {
    if (requested_ == passes_.size()) {
      const std::optional<Assignment> next = assigner_->next();
      if (!next) break;
      const std::vector<Range> ranges = passes_of(next->share, batch_);
      for (const Range& range : ranges) {
        const PassRole role{size_of(next->share), &range == &ranges.front(),
                            &range == &ranges.back()};
        passes_.push_back({next->batch, range, role});
      }
    }
    feed_->request(passes_[requested_].batch.epoch, passes_[requested_].positions);
  }
  return passes_.empty() ? nullptr : &passes_.front();
}

void PassQueue::take(const std::function<void(const BatchView&)>& use) {
  passes_.pop_front();
  --requested_;
  feed_->take(use);
}

void PassQueue::drop() {
  unwanted_ += std::exchange(requested_, 0);
  passes_.clear();
}

}  // namespace paceline
