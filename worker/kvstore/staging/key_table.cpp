#include "worker/kvstore/staging/key_table.h"

#include <cmath>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/protocol/wire_conversion.h"
#include "worker/device/device.h"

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
  std::set<const KeyInfo*> seen;
  for (const KeyCall& key_call : bucket) {
    if (!seen.insert(key_call.key).second)
      fail("key '{}' is in one bucket twice", key_call.key->name);
  }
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

KeyTable::KeyTable(const Rules& rules, Arena& arena)
    : rules_(rules), arena_(&arena), layout_(rules.servers) {
  validate(rules.compression);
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
  check_tensors(name, count, std::span(&init.value, 1));
  wire::Key key;
  key.set_name(name);
  key.set_type(static_cast<wire::Key::Type>(init.value.type));
  key.set_counter_name(init.counter_name);
  key.set_unsaved(!init.saved);
  set_layout(key, layout);
  if (init.optimizer) {
    check(*init.optimizer);
    *key.mutable_optimizer() = to_wire(*init.optimizer);
  }
  return key;
}

KeyTable::Added KeyTable::add(std::span<const KeyInit> keys) {
  const std::lock_guard lock(mutex_);
  if (keys_.size() + keys.size() > kMaxKeys) fail("a store holds at most {} keys", kMaxKeys);
  Added added;
  std::set<std::string> names;
  const auto padded = [](const KeyInit& init) {
    return round_up(init.value.count, PagePool::kAlignment / sizeof(float));
  };
  std::uint64_t total = 0;
  for (const KeyInit& init : keys) {
    if (keys_.contains(init.key.name()) || !names.insert(init.key.name()).second) {
      fail("key '{}' is already initialised", init.key.name());
    }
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
                              .home = resident ? init.value.device : nullptr};
    by_number_.push_back(&keys_[init.key.name()]);
    staging = staging.subspan(padded(init));
    added.key_calls.push_back(call_for(init.key, {init.value}, {}));
    added.key_calls.back().transfer.kind = wire::Request::INIT;
    added.key_calls.back().transfer.optimizer = init.optimizer.value_or(optimizer_);
  }
  added.declaration.set_layout(layout_.fingerprint());
  return added;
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

void KeyTable::choose_coding(Transfer& transfer) const {
  // Variances outgrow float16, and are not gradients that could wait in a residual.
  if (transfer.optimizer.rule == UpdateRule::kRunningAverage) return;
  transfer.reply_type = rules_.wire_type;
  if (!transfer.pushes()) return;
  transfer.coding = compresses() ? Coding::kTwoBit : coding_of(rules_.wire_type);
  if (!compresses()) return;
  transfer.threshold = rules_.compression.threshold;
  // A residual outlives changes of the loss scale, so it must be free of it.
  transfer.unscale =
      transfer.optimizer.skips_overflow ? std::exchange(transfer.optimizer.rescale, 1) : 1;
  transfer.gain = static_cast<float>(transfer.weight * transfer.unscale);
}

KeyCall KeyTable::call_for(const Key& key, std::vector<TensorView> values,
                           std::vector<MutableTensorView> outputs) const {
  const auto found = keys_.find(key.name());
  if (found == keys_.end()) fail("key '{}' was never initialised", key.name());
  const KeyInfo& info = found->second;
  check_tensors<TensorView>(info.name, info.count, values);
  check_tensors<MutableTensorView>(info.name, info.count, outputs);
  for (const TensorView& value : values) {
    if (info.home != nullptr && value.device == nullptr && !info.home->shares_host_memory()) {
      fail("key '{}' lives on {}, so its values cannot come from the host", info.name,
           info.home->name());
    }
  }
  return {&info, std::move(values), std::move(outputs), {.key = info.number}, info.home != nullptr};
}

KeyCall KeyTable::pull(const Key& key, Outputs outputs, int priority) const {
  if (outputs.empty()) fail("a pull of key '{}' has no output", key.name());
  const std::lock_guard lock(mutex_);
  KeyCall key_call = call_for(key, {}, std::move(outputs));
  key_call.transfer.priority = priority;
  key_call.transfer.optimizer.rule = key_call.key->optimizer.value_or(optimizer_).rule;
  choose_coding(key_call.transfer);
  return key_call;
}

std::vector<KeyCall> KeyTable::pull(std::vector<Pull> bucket, int priority) const {
  std::vector<KeyCall> key_calls;
  key_calls.reserve(bucket.size());
  for (Pull& item : bucket) key_calls.push_back(pull(item.key, std::move(item.outputs), priority));
  require_distinct_keys(key_calls);
  return key_calls;
}

KeyCall KeyTable::call_on_servers(const Key& key, KeyArray array, Values values,
                                  Outputs outputs) const {
  const std::lock_guard lock(mutex_);
  KeyCall key_call = call_for(key, std::move(values), std::move(outputs));
  if (key_call.resident) {
    fail("key '{}' lives on {}, where it cannot be inspected or overwritten", key.name(),
         key_call.key->home->name());
  }
  key_call.transfer.array = array;
  return key_call;
}

std::vector<KeyCall> KeyTable::pushpull(std::vector<PushPull> bucket) const {
  const std::lock_guard lock(mutex_);
  std::vector<KeyCall> key_calls;
  for (PushPull& item : bucket) {
    const PushOptions& options = item.options;
    KeyCall& key_call =
        key_calls.emplace_back(call_for(item.key, std::move(item.values), std::move(item.outputs)));
    const std::string& name = key_call.key->name;
    if (!std::isfinite(options.weight) || options.weight < 0) {
      fail("a push of key '{}' has weight {}, which must be zero or more", name, options.weight);
    }
    if (key_call.values.empty() && options.weight > 0)
      fail("a push of key '{}' has no values", name);
    if (options.optimizer) check(*options.optimizer);
    Transfer& transfer = key_call.transfer;
    transfer.kind = key_call.outputs.empty() ? wire::Request::PUSH : wire::Request::PUSH_PULL;
    transfer.priority = options.priority;
    transfer.weight = options.weight;
    transfer.mean = options.reduction == Reduction::kMean;
    transfer.step = options.step;
    transfer.optimizer = options.optimizer.value_or(key_call.key->optimizer.value_or(optimizer_));
    if (rules_.async && transfer.optimizer.rule == UpdateRule::kAssign) {
      fail("an async store has no rounds to sum, so call set_optimizer before pushing key '{}'",
           name);
    }
    choose_coding(transfer);
  }
  require_distinct_keys(key_calls);
  return key_calls;
}

}  // namespace paceline
