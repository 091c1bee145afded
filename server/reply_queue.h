#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "common/base/priority_queue.h"
#include "common/protocol/packet.h"
#include "proto/exchange.pb.h"

namespace paceline {

// A chunk that a worker is waiting to hear about.
struct Answer {
  std::uint32_t key = 0;
  std::uint32_t chunk = 0;
  std::uint32_t slot = 0;
  std::uint32_t words = 0;        // to send as a frame; zero: a bare acknowledgement
  Payload frame;                  // a sync round's; others are read when they leave
  std::optional<double> squares;  // of the sum that is held
};

// The answers for one worker, cut into messages by priority.
class ReplyQueue {
 public:
  void push(int priority, Answer answer) { answers_.push(priority, std::move(answer)); }

  // Takes one answer, and more while they fit `most_words`. `sending` is told of each, and returns
  // its frame if it has one. That is read only now, so an async reply is as fresh as it can be.
  std::optional<Packet<wire::ToWorker>> next(std::uint64_t most_words,
                                             const std::function<Payload(Answer&)>& sending);

 private:
  PriorityQueue<Answer> answers_;
};

}  // namespace paceline
