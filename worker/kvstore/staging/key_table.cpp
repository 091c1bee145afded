#include "worker/kvstore/staging/key_table.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/update_rule.h"
#include "worker/device/device.h"
#include "worker/kvstore/staging/tensor_checks.h"

namespace paceline {
namespace {

constexpr std::size_t kMaxNameBytes = 512;

void check(const Optimizer& o) {
  const bool finite = std::isfinite(o.learning_rate) && std::isfinite(o.momentum) &&
                      std::isfinite(o.weight_decay) && std::isfinite(o.rescale);
  const bool adam_ok = o.beta1 >= 0 && o.beta1 < 1 && o.beta2 >= 0 && o.beta2 < 1 && o.epsilon > 0;
  if (!finite || !adam_ok) {
    fail("an optimizer needs finite values, betas in [0, 1) and a positive epsilon; got {}",
         describe(o));
  }
}

// Names go into messages and into the JSON header of the model file, which must be UTF-8.
void check_name(const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes || name == "__metadata__" || !is_utf8(name)) {
    fail("'{}' cannot name a key: a name is 1 to {} bytes of UTF-8, and not __metadata__",
         name.substr(0, kMaxNameBytes), kMaxNameBytes);
  }
}

void require_distinct_keys(std::span<const KeyCall> bucket) {
  if (bucket.size() < 2) return;
  std::set<const KeyInfo*> seen;
  for (const KeyCall& call : bucket) {
    if (!seen.insert(call.key).second) fail("key '{}' is in one bucket twice", call.key->name);
  }
}

KeyCall make_call(const KeyInfo& key, std::vector<TensorView> values,
                  std::vector<MutableTensorView> outputs, KeyRequest request) {
  request.key = key.number;
  return {&key, std::move(values), std::move(outputs), request, key.home != nullptr};
}

const KeyInfo& require_on_servers(const KeyInfo& key) {
  if (key.home == nullptr) return key;
  fail("key '{}' lives on {}, where it cannot be inspected or overwritten", key.name,
       key.home->name());
}

}  // namespace

void validate(const GradientCompression& compression) {
  if (compression.type != "none" && compression.type != "2bit") {
    fail<UsageError>("there is no gradient compression '{}'. Choose none or 2bit.",
                     compression.type);
  }
  if (!std::isnormal(compression.threshold) || compression.threshold < 0) {
    fail<UsageError>("the threshold of gradient compression must be a positive number, not {}",
                     compression.threshold);
  }
}

void KeyTable::require_new(const std::string& name, std::set<std::string>& of_call) const {
  if (keys_.contains(name) || !of_call.insert(name).second)
    fail("key '{}' is already initialised", name);
  if (keys_.size() + of_call.size() > kMaxKeys) fail("a store holds at most {} keys", kMaxKeys);
}

wire::Key KeyTable::declare(const KeyInit& init) const {
  const std::string& name = init.key.name();
  check_name(name);
  if (!init.counter_name.empty()) check_name(init.counter_name);
  TensorLayout layout = init.layout;
  if (layout.shape.empty()) layout.shape = {init.value.count};
  validate(layout);
  const std::uint64_t count = element_count(layout.shape);
  if (count > kMaxKeyElements) {
    fail("key '{}' has {} elements; the limit is {}", name, count, kMaxKeyElements);
  }
  check_count(name, count, init.value.count);
  if (!init.zeros) check_tensors(name, count, std::span(&init.value, 1));
  wire::Key key;
  key.set_name(name);
  key.set_type(static_cast<wire::Key::Type>(init.value.type));
  key.set_counter_name(init.counter_name);
  key.set_unsaved(!init.saved);
  key.set_transient(init.transient);
  set_layout(key, layout);
  if (init.optimizer) {
    check(*init.optimizer);
    *key.mutable_optimizer() = to_wire(*init.optimizer);
  }
  return key;
}

KeyTable::Added KeyTable::add(std::span<const KeyInit> keys) {
  const std::lock_guard lock(mutex_);
  Added added;
  std::set<std::string> names;
  const auto padded = [](const KeyInit& init) {
    return round_up(init.value.count, PagePool::kAlignment / sizeof(float));
  };
  std::uint64_t total = 0;
  for (const KeyInit& init : keys) {
    require_new(init.key.name(), names);
    *added.declaration.add_keys() = declare(init);
    total += padded(init);
  }
  const bool resident = rules_.resident && !codes_values();
  // In one piece, so that keys that adjoin on a device can be copied as one.
  std::span<float> staging = arena_->allocate(total, Arena::Use::kStaging);
  for (const KeyInit& init : keys) {
    keys_[init.key.name()] = {.number = layout_.add_key(init.value.count),
                              .name = init.key.name(),
                              .count = init.value.count,
                              .optimizer = init.optimizer,
                              .staging = staging.first(init.value.count),
                              .home = resident && !init.zeros ? init.value.device : nullptr};
    by_number_.push_back(&keys_[init.key.name()]);
    staging = staging.subspan(padded(init));
    // Zeros need an answer too: no other worker may push before the servers have heard of the key.
    added.calls.push_back(make_call(*by_number_.back(), init.zeros ? Values() : Values(init.value),
                                    {},
                                    {.kind = wire::Request::INIT,
                                     .weight = init.zeros ? 0.0 : 1.0,
                                     .optimizer = init.optimizer.value_or(optimizer_)}));
  }
  added.declaration.set_layout(layout_.fingerprint());
  return added;
}

wire::Declaration KeyTable::add_tables(std::span<const wire::Key> tables) {
  const std::lock_guard lock(mutex_);
  std::set<std::string> names;
  for (const wire::Key& table : tables) {
    check_name(table.name());
    require_new(table.name(), names);
  }
  wire::Declaration declaration;
  for (const wire::Key& table : tables) {
    KeyInfo& info = keys_[table.name()];
    info = {.number = layout_.add_key(0), .name = table.name(), .table = true};
    by_number_.push_back(&info);
    *declaration.add_keys() = table;
  }
  declaration.set_layout(layout_.fingerprint());
  return declaration;
}

void KeyTable::check_new(std::span<const KeyInit> keys) const {
  const std::lock_guard lock(mutex_);
  std::set<std::string> names;
  for (const KeyInit& init : keys) {
    require_new(init.key.name(), names);
    declare(init);
  }
}

bool KeyTable::has_dense(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = keys_.find(key.name());
  return found != keys_.end() && !found->second.table;
}

std::uint32_t KeyTable::begin_init() {
  const std::lock_guard lock(mutex_);
  first_in_init_ = by_number_.size();
  return layout_.keys();
}

void KeyTable::end_init() {
  const std::lock_guard lock(mutex_);
  first_in_init_ = kMaxKeys;
}

Optimizer KeyTable::optimizer() const {
  const std::lock_guard lock(mutex_);
  return optimizer_;
}

void KeyTable::set_optimizer(const Optimizer& optimizer) {
  check(optimizer);
  const std::lock_guard lock(mutex_);
  optimizer_ = optimizer;
}

void KeyTable::set_compression(const GradientCompression& compression) {
  validate(compression);
  const std::lock_guard lock(mutex_);
  for (const KeyInfo* key : by_number_) {
    if (key->home == nullptr || compression.type == "none") continue;
    fail(
        "key '{}' already lives on {}, where nothing is compressed.\n  Set gradient compression "
        "before init.",
        key->name, key->home->name());
  }
  rules_.compression = compression;
}

bool KeyTable::makes_resident() const {
  const std::lock_guard lock(mutex_);
  return rules_.resident && !codes_values();
}

bool KeyTable::compresses_pushes() const {
  const std::lock_guard lock(mutex_);
  return compresses();
}

std::string KeyTable::describe_coding() const {
  const std::lock_guard lock(mutex_);
  const std::string_view type = name_of(rules_.wire_type);
  if (!compresses()) return std::string(type);
  return fmt::format("2bit with threshold {}, and gets {} back", rules_.compression.threshold,
                     type);
}

const KeyInfo& KeyTable::info(std::uint32_t number) const {
  const std::lock_guard lock(mutex_);
  if (number >= by_number_.size()) fail("key number {} was never initialised", number);
  return *by_number_[number];
}

KeyRequest KeyTable::with_coding(KeyRequest request) const {
  // Variances outgrow float16, and are not gradients that could wait in a residual.
  if (request.optimizer.rule == UpdateRule::kRunningAverage) return request;
  request.reply_type = rules_.wire_type;
  if (!request.pushes()) return request;
  request.coding = compresses() ? Coding::kTwoBit : coding_of(rules_.wire_type);
  if (!compresses()) return request;
  request.threshold = rules_.compression.threshold;
  // A residual outlives changes of the loss scale, so it must be free of it.
  if (request.optimizer.skips_overflow) {
    request.unscale = std::exchange(request.optimizer.rescale, 1);
  }
  return request;
}

const KeyInfo& KeyTable::find(const Key& key, std::span<const TensorView> values,
                              std::span<const MutableTensorView> outputs) const {
  const auto found = keys_.find(key.name());
  if (found == keys_.end()) fail("key '{}' was never initialised", key.name());
  const KeyInfo& info = found->second;
  if (info.number >= first_in_init_) {
    fail("key '{}' is not initialised yet: another thread's init has not returned", info.name);
  }
  if (info.table) {
    fail<UsageError>(
        "key '{}' is a table or row-sparse, so it takes no dense call.\n  Push rows to it, and "
        "read "
        "them with row_sparse_pull or look_up.",
        info.name);
  }
  check_tensors(info.name, info.count, values);
  check_tensors(info.name, info.count, outputs);
  for (const TensorView& value : values) {
    if (info.home != nullptr && value.device == nullptr && !info.home->shares_host_memory()) {
      fail("key '{}' lives on {}, so its values cannot come from the host", info.name,
           info.home->name());
    }
  }
  if (info.home != nullptr && !(std::ranges::all_of(values, is_aligned<TensorView>) &&
                                std::ranges::all_of(outputs, is_aligned<MutableTensorView>))) {
    fail("key '{}' lives on {}, so its tensors cannot be misaligned", info.name, info.home->name());
  }
  return info;
}

std::vector<KeyCall> KeyTable::pushpull(std::vector<PushPull>&& bucket) const {
  const std::lock_guard lock(mutex_);
  std::vector<KeyCall> calls;
  calls.reserve(bucket.size());
  for (auto& [key, values, outputs, options] : bucket) {
    const KeyInfo& info = find(key, values, outputs);
    const std::string& name = info.name;
    if (!std::isfinite(options.weight) || options.weight < 0) {
      fail("a push of key '{}' has weight {}, which must be zero or more", name, options.weight);
    }
    if (values.empty() && options.weight > 0) fail("a push of key '{}' has no values", name);
    if (options.optimizer) check(*options.optimizer);
    const KeyRequest request{
        .kind = outputs.empty() ? wire::Request::PUSH : wire::Request::PUSH_PULL,
        .priority = options.priority,
        .weight = options.weight,
        .mean = options.reduction == Reduction::kMean,
        .optimizer = options.optimizer.value_or(info.optimizer.value_or(optimizer_)),
        .step = options.step,
        .per_worker = options.reduction == Reduction::kPerWorker};
    if (options.whole_step != bucket.front().options.whole_step) {
      fail("key '{}' is in one bucket with '{}', but not in the same step", name,
           bucket.front().key.name());
    }
    if (rules_.async && request.optimizer.rule == UpdateRule::kAssign) {
      fail("an async store has no rounds to sum, so call set_optimizer before pushing key '{}'",
           name);
    }
    calls.push_back(make_call(info, std::move(values), std::move(outputs), with_coding(request)));
  }
  require_distinct_keys(calls);
  return calls;
}

std::vector<KeyCall> KeyTable::pull(std::vector<Pull>&& bucket, int priority) const {
  const std::lock_guard lock(mutex_);
  std::vector<KeyCall> calls;
  calls.reserve(bucket.size());
  for (auto& [key, outputs] : bucket) {
    if (outputs.empty()) fail("a pull of key '{}' has no output", key.name());
    const KeyInfo& info = find(key, {}, outputs);
    const KeyRequest request{.priority = priority,
                             .optimizer = {.rule = info.optimizer.value_or(optimizer_).rule}};
    calls.push_back(make_call(info, {}, std::move(outputs), with_coding(request)));
  }
  require_distinct_keys(calls);
  return calls;
}

const KeyInfo& KeyTable::resident(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const KeyInfo& info = find(key, {}, {});
  if (info.home == nullptr || info.count == 0) fail("key '{}' lives on no device", info.name);
  return info;
}

KeyCall KeyTable::inspect(const Key& key, KeyArray array, MutableTensorView output) const {
  const std::lock_guard lock(mutex_);
  return make_call(require_on_servers(find(key, {}, {&output, 1})), {}, {output}, {.array = array});
}

KeyCall KeyTable::overwrite(const Key& key, KeyArray array, TensorView value,
                            UpdateRule rule) const {
  if (array != KeyArray::kValues && state_arrays({.rule = rule, .momentum = 1}) == 0) {
    fail("the state of key '{}' cannot be set for a rule that keeps none", key.name());
  }
  const std::lock_guard lock(mutex_);
  return make_call(require_on_servers(find(key, {&value, 1}, {})), {value}, {},
                   {.kind = wire::Request::INIT, .array = array, .optimizer = {.rule = rule}});
}

}  // namespace paceline
