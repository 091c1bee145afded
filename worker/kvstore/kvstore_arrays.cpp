// The calls of KVStore that read and set a key's arrays as the servers hold them.

#include <utility>

#include "common/base/error.h"
#include "common/tensor/update_rule.h"
#include "worker/kvstore/store_impl.h"

namespace paceline {

Ticket KVStore::inspect(const Key& key, KeyArray array, MutableTensorView output) {
  return impl_->guarded([&] {
    return impl_->pipeline.submit({impl_->keys.call_on_servers(key, array, {}, {output})});
  });
}

Ticket KVStore::overwrite(const Key& key, KeyArray array, TensorView value, UpdateRule rule,
                          std::optional<std::uint64_t> updates) {
  return impl_->guarded([&] {
    if (impl_->joining) fail("a worker that joins must call regroup before it overwrites a key");
    if (array != KeyArray::kValues && state_arrays({.rule = rule, .momentum = 1}) == 0) {
      fail("the state of key '{}' cannot be set for a rule that keeps none", key.name());
    }
    KeyCall key_call = impl_->keys.call_on_servers(key, array, {value}, {});
    key_call.transfer.kind = wire::Request::INIT;
    key_call.transfer.optimizer.rule = rule;
    key_call.transfer.step = updates;
    return impl_->pipeline.submit({std::move(key_call)});
  });
}

}  // namespace paceline
