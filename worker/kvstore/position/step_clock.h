#pragma once

#include <memory>
#include <utility>

#include "common/base/clock.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/position/loader_pace.h"

namespace paceline {

// Times a worker's steps for its Balancer.
class StepClock {
 public:
  explicit StepClock(Accounts& accounts) : accounts_(accounts.shared_from_this()) { lap(); }

  // The time since the last call.
  StepTime lap() {
    const auto waited = [&](Wait cause) { return accounts_->waited(cause).count(); };
    const StepTime now{Clock::now().time_since_epoch().count(),
                       waited(Wait::kExchange) + waited(Wait::kPeers) + waited(Wait::kCheckpoint),
                       waited(Wait::kInput)};
    const StepTime then = std::exchange(totals_, now);
    return {now.whole - then.whole, now.for_others - then.for_others,
            now.for_input - then.for_input};
  }

 private:
  std::shared_ptr<const Accounts> accounts_;
  StepTime totals_;
};

}  // namespace paceline
