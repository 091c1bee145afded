#include "worker/kvstore/exchange/transfer.h"

#include "common/protocol/wire_conversion.h"

namespace paceline {

void KeyRequest::describe(std::uint64_t round, wire::Request& request) const {
  request.set_kind(kind);
  request.set_key(key);
  request.set_priority(priority);
  request.set_round(round);
  request.set_step(step.value_or(round));
  if (kind != wire::Request::PULL) request.set_weight(weight);
  if (pushes()) {
    request.set_mean(mean);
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
