#pragma once

#include <algorithm>
#include <cstdint>

#include "common/link/link_rate.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {

// The least size of message that a connection aims for. Where the cores are the limit, sizes that
// follow the rate alone would shrink, cost more work for each byte, and lower the rate further. So
// messages grow while the link keeps up with them more often than not.
class MessageGrowth {
 public:
  // The link `kept_up` with a message of `bytes` if it had drained in time for the next.
  void note(std::uint64_t bytes, bool kept_up) {
    if (!kept_up) {
      elements_ = std::max(kMessageElements, elements_ * 10 / 11);
    } else if (2 * bytes >= elements_ * sizeof(float)) {  // any link keeps up with a trickle
      elements_ = std::min(LinkRate::kLargestMessageElements, elements_ * 11 / 10);
    }
  }

  std::uint64_t elements() const { return elements_; }

 private:
  std::uint64_t elements_ = kMessageElements;
};

}  // namespace paceline
