#include "worker/kvstore/resident_keys.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/checkpoint_part.h"
#include "common/error.h"
#include "common/wire_conversion.h"

namespace paceline {

BusyStreams ResidentKeys::begin(std::span<const Part> parts) {
  BusyStreams busy;
  lanes_->begin_call();
  std::vector<Run> runs;
  for (const Part& part : parts) {
    Lane& lane = lanes_->of(*part.key->home);
    lanes_->await_ready(part.values, &lane, busy);
    lanes_->await_ready(part.outputs, &lane, busy);
    busy.insert(&lane.outward());
    if (part.transfer.kind == wire::Request::INIT) create(part, lane.outward());
    if (!part.transfer.pushes()) continue;
    ++keys_.at(part.key->number).pushes;
    if (!part.transfer.has_values()) continue;
    if (runs.empty() || runs.back().lane != &lane ||
        runs.back().values.front().count + part.key->count > Lane::kSliceElements ||
        !extend(runs.back().values, part.values)) {
      runs.push_back({&lane, part.values});
    }
    runs.back().parts.push_back(&part);
  }
  for (const Run& run : runs) update(run, busy);
  deliver(parts, busy);
  return busy;
}

void ResidentKeys::create(const Part& part, Stream& stream) {
  const KeyInfo& key = *part.key;
  Resident& resident = keys_[key.number];
  resident.key = &key;
  resident.weights = key.home->allocate((key.count + 1) * sizeof(float));
  resident.mark_on_host = arena_->allocate(1);
  stream.zero(resident.mark(), sizeof(std::uint32_t));
  const TensorView& value = part.values.front();
  stream.sum({&value.data, 1}, value.type, 1, resident.values(), key.count, nullptr);
  // Now, so that no step need allocate.
  prepare_state(resident, part.transfer.optimizer, stream);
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

void ResidentKeys::update(const Run& run, BusyStreams& busy) {
  Stream& stream = run.lane->outward();
  for (const Part* part : run.parts) {
    Resident& resident = keys_.at(part->key->number);
    prepare_state(resident, part->transfer.optimizer, stream);
    if (resident.marked()) stream.zero(resident.mark(), sizeof(std::uint32_t));
    ++resident.updates;
    ++resident.under_rule;
  }
  const TensorView& whole = run.values.front();
  for (std::uint64_t at = 0; at < whole.count; at += Lane::kSliceElements) {
    const std::uint64_t count = std::min(Lane::kSliceElements, whole.count - at);
    std::vector<const void*> terms = lanes_->collect(*run.lane, run.values, at, count, busy);
    for (const Part* part : run.parts) {
      const std::uint64_t own = std::min(count, part->key->count);
      apply(*part, terms, at, own, *run.lane);
      for (const void*& term : terms) {
        term = static_cast<const std::byte*>(term) + own * size_of(whole.type);
      }
    }
  }
  for (const Part* part : run.parts) {
    const Resident& resident = keys_.at(part->key->number);
    stream.copy(resident.mark(), resident.mark_on_host.data(), sizeof(std::uint32_t));
  }
}

void ResidentKeys::apply(const Part& part, std::span<const void* const> terms, std::uint64_t first,
                         std::uint64_t count, Lane& lane) const {
  const Resident& resident = keys_.at(part.key->number);
  const Transfer& transfer = part.transfer;
  const Optimizer& optimizer = transfer.optimizer;
  const auto factor = static_cast<float>((transfer.mean ? 1 : transfer.weight) * optimizer.rescale);
  const auto state = [&](std::size_t index) {
    return index < resident.state.size() ? resident.array(index + 1) + first : nullptr;
  };
  float* gradient = lane.outward_scratch();
  lane.outward().sum(terms, part.values.front().type, factor, gradient, count,
                     optimizer.rule == UpdateRule::kAssign ? nullptr : resident.mark());
  lane.outward().update(prepare_update(optimizer, resident.under_rule),
                        {resident.values() + first, gradient, state(0), state(1), count},
                        resident.mark());
}

void ResidentKeys::deliver(std::span<const Part> parts, BusyStreams& busy) {
  std::set<std::pair<Lane*, Lane*>> ordered;
  std::vector<std::vector<MutableTensorView>> spreads;
  for (const Part& part : parts) {
    Lane& home = lanes_->of(*part.key->home);
    std::span<const MutableTensorView> direct = part.outputs;
    if (direct.size() > 1 && std::ranges::count(direct, nullptr, &MutableTensorView::device) == 0) {
      direct = direct.first(1);
      if (spreads.empty() || !extend(spreads.back(), part.outputs)) spreads.push_back(part.outputs);
    }
    for (const MutableTensorView& output : direct) {
      Lane& receiver = output.device == nullptr ? home : lanes_->of(*output.device);
      if (ordered.emplace(&home, &receiver).second) home.order(home.outward(), receiver.inward());
      receiver.deliver(keys_.at(part.key->number).values(), output);
      busy.insert(&receiver.inward());
    }
  }
  for (const auto& outputs : spreads) lanes_->spread(outputs, busy);
}

void ResidentKeys::end(std::span<const Part> parts) {
  for (const Part& part : parts) {
    const Transfer& transfer = part.transfer;
    Resident& resident = keys_.at(part.key->number);
    if (!transfer.pushes() || !transfer.has_values() || !resident.marked()) continue;
    if (!transfer.optimizer.skips_overflow) {
      throw Error(nonfinite_gradient_message(0, part.key->name,
                                             transfer.step.value_or(resident.pushes - 1)));
    }
    *transfer.overflowed = true;
    --resident.updates;
    --resident.under_rule;
  }
}

std::vector<Part> ResidentKeys::hand_over() {
  std::vector<Part> parts;
  for (auto& [number, resident] : keys_) {
    resident.state.clear();
    const KeyInfo& key = *resident.key;
    parts.push_back(
        {.key = &key,
         .values = {TensorView(resident.values(), key.count, DType::kFloat32, key.home)},
         .transfer = {.kind = wire::Request::INIT, .key = number, .step = resident.updates}});
  }
  return parts;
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
  // A server counts by chunk, and loss scaling may have skipped some. The key takes the largest.
  resident.rule = static_cast<UpdateRule>(header.rule());
  resident.updates = std::max(resident.updates, std::ranges::max(header.updates()));
  resident.under_rule =
      std::max(resident.under_rule, std::ranges::max(header.updates_under_rule()));
}

}  // namespace paceline
