#include "worker/kvstore/exchange/transfer.h"

#include "common/protocol/wire_conversion.h"

namespace paceline {

void KeyRequest::describe(const PushCount& earlier, wire::Request& request) const {
  request.set_kind(kind);
  request.set_key(key);
  request.set_priority(priority);
  request.set_round(earlier.rounds);
  request.set_step(step.value_or(earlier.pushes));
  if (kind != wire::Request::PULL) request.set_weight(weight);
  if (pushes()) {
    request.set_mean(mean);
    request.set_per_worker(per_worker);
    request.set_phase(static_cast<wire::Request::Phase>(phase));
    if (phase == Phase::kApply) request.set_factor(factor);
    *request.mutable_optimizer() = to_wire(optimizer);
  } else if (array != KeyArray::kValues) {
    request.set_array(static_cast<wire::Request::Array>(array));
    *request.mutable_optimizer() = to_wire(optimizer);
  }
  request.set_coding(static_cast<wire::Coding>(coding));
  request.set_threshold(threshold);
  request.set_reply_coding(static_cast<wire::Coding>(reply_type));
}

}  // namespace paceline
