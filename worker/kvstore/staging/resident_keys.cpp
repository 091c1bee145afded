#include "worker/kvstore/staging/resident_keys.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"
#include "common/protocol/wire_conversion.h"

namespace paceline {
namespace {

// In a whole step the squares have shown that already.
bool checks_gradient(const KeyCall& call) {
  return applies_gradient(call) && call.request.phase == Phase::kAtOnce &&
         call.request.optimizer.rule != UpdateRule::kAssign;
}

// Whether the update itself writes the first output.
bool update_delivers(const KeyCall& call) {
  if (!applies_gradient(call) || call.outputs.empty()) return false;
  const MutableTensorView& output = call.outputs.front();
  const DType type = call.values.front().type;
  return output.device == call.key->home &&
         (output.type == type || output.type == DType::kFloat32 || type == DType::kFloat32);
}

}  // namespace

BusyStreams ResidentKeys::begin(std::span<const KeyCall> calls) {
  BusyStreams busy;
  lanes_->begin_call();
  std::map<Lane*, std::vector<WeightUpdate>> direct;
  std::vector<Run> runs;
  std::vector<DeviceFlag> flags;
  for (const KeyCall& call : calls) {
    Lane& lane = lanes_->of(*call.key->home);
    lanes_->await_ready(call.values, &lane, busy);
    lanes_->await_ready(call.outputs, &lane, busy);
    busy.insert(&lane.outward());
    if (call.request.kind == wire::Request::INIT) create(call, lane);
    Resident& resident = keys_.at(call.key->number);
    if (call.request.pushes()) ++resident.pushes;
    if (!applies_gradient(call)) continue;
    prepare_state(resident, call.request.optimizer, lane.outward());
    if (checks_gradient(call)) flags.push_back(resident.nonfinite);
    ++resident.updates;
    ++resident.under_rule;
    if (const TensorView& value = call.values.front(); needs_no_sum(call)) {
      direct[&lane].push_back(update_for(call, {0, value.count}, value.data, value.type));
    } else {
      add_to_runs(runs, lane, call);
    }
  }
  for (const auto& [lane, updates] : direct) lane->outward().update(updates);
  for (const Run& run : runs) sum_and_update(run, busy);
  fetch_flags(flags);
  deliver(calls, busy);
  return busy;
}

void ResidentKeys::create(const KeyCall& call, Lane& lane) {
  const KeyInfo& key = *call.key;
  Resident& resident = keys_[key.number];
  resident.key = &key;
  resident.weights = key.home->allocate(key.count * sizeof(float));
  resident.nonfinite = lane.flags().add();
  const TensorView& value = call.values.front();
  lane.outward().sum({&value.data, 1}, value.type, 1, resident.values(), key.count);
  // Now, so that no step need allocate.
  prepare_state(resident, call.request.optimizer, lane.outward());
}

void ResidentKeys::prepare_state(Resident& resident, const Optimizer& optimizer, Stream& stream) {
  const std::size_t bytes = resident.key->count * sizeof(float);
  if (!keeps_state(resident.rule, optimizer)) {
    for (const Memory& array : resident.state) stream.zero(array.get(), bytes);
    resident.under_rule = 0;
  }
  resident.rule = optimizer.rule;
  reserve_state(resident, state_arrays(optimizer), stream);
}

void ResidentKeys::reserve_state(Resident& resident, std::size_t arrays, Stream& stream) {
  const std::size_t bytes = resident.key->count * sizeof(float);
  while (resident.state.size() < arrays) {
    stream.zero(resident.state.emplace_back(resident.key->home->allocate(bytes)).get(), bytes);
  }
}

WeightUpdate ResidentKeys::update_for(const KeyCall& call, Extent extent, const void* gradient,
                                      DType type) const {
  const Resident& resident = keys_.at(call.key->number);
  const KeyRequest& request = call.request;
  const Optimizer& optimizer = request.optimizer;
  const auto moment = [&](int number) {
    return number <= state_arrays(optimizer) ? resident.array(number) + extent.offset : nullptr;
  };
  WeightUpdate update{.step = prepare_update(optimizer, resident.under_rule),
                      .count = extent.count,
                      .weights = resident.values() + extent.offset,
                      .first_moment = moment(1),
                      .second_moment = moment(2),
                      .gradient = gradient,
                      .gradient_type = type,
                      .factor = gradient_factor(request),
                      .nonfinite = checks_gradient(call) ? resident.nonfinite.on_device : nullptr,
                      .clip = request.factor};
  if (update_delivers(call)) {
    update.output = element_at(call.outputs.front(), extent.offset);
    update.output_type = call.outputs.front().type;
  }
  return update;
}

void ResidentKeys::sum_and_update(const Run& run, BusyStreams& busy) {
  Stream& stream = run.lane->outward();
  const TensorView& whole = run.values.front();
  for (std::uint32_t slice = 0; slice < count_slices(whole.count); ++slice) {
    const auto [first, count] = slice_extent(whole.count, slice);
    const std::vector<const void*> terms =
        lanes_->collect(*run.lane, run.values, first, count, busy);
    const auto* sum = static_cast<const float*>(terms.front());
    if (terms.size() > 1 || whole.type != DType::kFloat32) {
      stream.sum(terms, whole.type, 1, run.lane->outward_scratch(), count);
      sum = run.lane->outward_scratch();
    }
    std::vector<WeightUpdate> updates;
    for (const KeyCall* call : run.calls) {
      const std::uint64_t own = std::min(count, call->key->count);
      updates.push_back(update_for(*call, {first, own}, sum, DType::kFloat32));
      sum += own;
    }
    stream.update(updates);
  }
}

void ResidentKeys::deliver(std::span<const KeyCall> calls, BusyStreams& busy) {
  std::set<std::pair<Lane*, Lane*>> ordered;
  std::vector<std::vector<MutableTensorView>> spreads;
  for (const KeyCall& call : calls) {
    Lane& home = lanes_->of(*call.key->home);
    const auto follow_update = [&](Lane& receiver) {
      if (ordered.emplace(&home, &receiver).second) home.order(home.outward(), receiver.inward());
      busy.insert(&receiver.inward());
    };
    std::span<const MutableTensorView> direct = call.outputs;
    if (direct.size() > 1 && std::ranges::count(direct, nullptr, &MutableTensorView::device) == 0) {
      direct = direct.first(1);
      follow_update(lanes_->of(*direct.front().device));
      if (spreads.empty() || !extend(spreads.back(), call.outputs)) spreads.push_back(call.outputs);
    }
    for (const MutableTensorView& output : direct.subspan(update_delivers(call) ? 1 : 0)) {
      Lane& receiver = output.device == nullptr ? home : lanes_->of(*output.device);
      follow_update(receiver);
      receiver.deliver(keys_.at(call.key->number).values(), DType::kFloat32, output);
    }
  }
  for (const auto& outputs : spreads) lanes_->spread(outputs, busy);
}

void ResidentKeys::end(std::span<const KeyCall> calls) const {
  for (const KeyCall& call : calls) {
    const Resident& resident = keys_.at(call.key->number);
    if (checks_gradient(call) && resident.nonfinite.is_set()) {
      throw Error(nonfinite_gradient_message(0, call.key->name,
                                             call.request.step.value_or(resident.pushes - 1)));
    }
  }
}

std::vector<KeyCall> ResidentKeys::hand_over() {
  std::vector<KeyCall> calls;
  for (auto& [number, resident] : keys_) {
    resident.state.clear();
    const KeyInfo& key = *resident.key;
    calls.push_back(
        {.key = &key,
         .values = {TensorView(resident.values(), key.count, DType::kFloat32, key.home)},
         .request = {.kind = wire::Request::INIT, .key = number, .step = resident.updates}});
  }
  return calls;
}

void ResidentKeys::copy_to(std::vector<States>& packets) {
  for (const auto& [number, resident] : keys_) {
    const KeyInfo& key = *resident.key;
    Stream& stream = lanes_->of(*key.home).outward();
    std::vector<Payload> arrays;
    for (std::size_t index = 0; index <= resident.state.size(); ++index) {
      const std::shared_ptr<float[]> copy(new float[key.count]);
      stream.copy(resident.array(index), copy.get(), key.count * sizeof(float));
      stream.synchronize();
      arrays.push_back({{copy.get(), key.count}, copy});
    }
    wire::ChunkStates header;
    header.set_rule(static_cast<std::uint32_t>(resident.rule));
    header.add_updates(resident.updates);
    header.add_updates_under_rule(resident.under_rule);
    append_states(key, header, arrays, packets);
  }
}

ResidentKey ResidentKeys::view(const KeyInfo& key) const {
  const Resident& resident = keys_.at(key.number);
  ResidentKey found{.updates = resident.under_rule};
  for (std::size_t index = 0; index <= resident.state.size(); ++index)
    found.arrays.emplace_back(resident.array(index), key.count, DType::kFloat32, key.home);
  return found;
}

void ResidentKeys::set_updates(const KeyInfo& key, std::uint64_t updates) {
  Resident& resident = keys_.at(key.number);
  resident.updates = resident.under_rule = updates;
}

void ResidentKeys::restore(const KeyInfo& key, const States& states) {
  const wire::ChunkStates& header = states.header;
  if (header.chunks().empty()) return;
  if (!holds_weights(header)) fail("the checkpoint's state of key '{}' is malformed", key.name);
  Resident& resident = keys_.at(key.number);
  Stream& stream = lanes_->of(*key.home).outward();
  reserve_state(resident, header.arrays() - 1, stream);
  for_each_frame(key, states,
                 [&](std::size_t array, std::uint64_t first, std::span<const float> values) {
                   stream.copy(values.data(), resident.array(array) + first, values.size_bytes());
                 });
  stream.synchronize();
  // A server counts by chunk, and the counts may differ. The key takes the largest.
  resident.rule = static_cast<UpdateRule>(header.rule());
  resident.updates = std::max(resident.updates, std::ranges::max(header.updates()));
  resident.under_rule =
      std::max(resident.under_rule, std::ranges::max(header.updates_under_rule()));
}

}  // namespace paceline
