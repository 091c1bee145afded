#include "worker/kvstore/staging.h"

#include <algorithm>

#include "common/chunk_layout.h"
#include "common/update_kernels.h"

namespace paceline {
namespace {

// One tensor on each device, and the host array that matches them.
template <typename View>
struct Run {
  std::vector<View> views;
  float* host = nullptr;
};

template <typename View>
void append(std::vector<Run<View>>& runs, std::vector<View> views, float* host) {
  if (runs.empty() || runs.back().host + runs.back().views.front().count != host ||
      !extend(runs.back().views, views)) {
    runs.push_back({std::move(views), host});
  }
}

void sum_on_host(std::span<const TensorView> values, std::span<float> total) {
  const DType type = values.front().type;
  if (values.size() == 1 && type == DType::kFloat32) {
    copy_streaming({static_cast<const float*>(values.front().data), total.size()}, total.data());
    return;
  }
  std::vector<float> widened(type == DType::kFloat32 ? 0 : values.size() * kChunkElements);
  std::vector<Term> terms(values.size());
  for (std::uint64_t first = 0; first < total.size(); first += kChunkElements) {
    const std::uint64_t count = std::min<std::uint64_t>(kChunkElements, total.size() - first);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const void* from = element_at(values[i], first);
      if (type != DType::kFloat32) {
        widen(from, type, {&widened[i * kChunkElements], count});
        from = &widened[i * kChunkElements];
      }
      terms[i].values = static_cast<const float*>(from);
    }
    weighted_sum(terms, total.subspan(first, count));
  }
}

}  // namespace

template <typename View>
std::optional<Place> Staging::place_of(const View& view) const {
  if (view.type != DType::kFloat32 || !on_host(view)) return std::nullopt;
  return arena_->locate(view.data, view.count);
}

bool Staging::sums_on_device(const Part& part) const {
  const auto& values = part.values;
  // A lone tensor needs no sum, so the store's type does not matter.
  return (reduces_on_device_ || (values.size() == 1 && !on_host(values.front()))) &&
         std::ranges::all_of(values, [](const TensorView& view) { return view.device != nullptr; });
}

BusyStreams Staging::hold(std::span<const Part> parts) {
  BusyStreams gates;
  lanes_->begin_call();
  for (const Part& part : parts) {
    if (part.transfer.has_values() && sums_on_device(part)) lanes_->hold(part.values, gates);
  }
  return gates;
}

BusyStreams Staging::begin_gather(std::span<Part> parts) {
  BusyStreams busy;
  std::vector<Run<TensorView>> runs;
  lanes_->begin_call();
  for (Part& part : parts) {
    Transfer& transfer = part.transfer;
    const bool sends = transfer.has_values();
    const bool by_device = sends && sums_on_device(part);
    lanes_->await_ready(part.values, by_device ? &lanes_->of(*part.values.front().device) : nullptr,
                        busy);
    lanes_->await_ready(part.outputs, nullptr, busy);
    if (!sends) continue;
    if (part.values.size() == 1 && place_of(part.values.front())) {
      transfer.source = static_cast<const float*>(part.values.front().data);
    } else if (by_device) {
      transfer.source = part.key->staging.data();
      append(runs, part.values, part.key->staging.data());
    } else {
      copy_to_host(part, busy);
    }
  }
  for (const auto& run : runs) reduce_on_device(run.views, run.host, busy);
  return busy;
}

void Staging::reduce_on_device(std::span<const TensorView> values, float* total,
                               BusyStreams& busy) {
  const TensorView& first = values.front();
  Lane& lane = lanes_->of(*first.device);
  Stream& stream = lane.outward();
  busy.insert(&stream);
  if (values.size() == 1 && first.type == DType::kFloat32) {
    stream.copy(first.data, total, first.count * sizeof(float));
    return;
  }
  for (std::uint64_t at = 0; at < first.count; at += Lane::kSliceElements) {
    const std::uint64_t count = std::min(Lane::kSliceElements, first.count - at);
    const std::vector<const void*> terms = lanes_->collect(lane, values, at, count, busy);
    if (first.device->shares_host_memory()) {
      stream.sum(terms, first.type, 1, total + at, count, nullptr);
      continue;
    }
    const void* sum = terms.front();
    if (terms.size() > 1 || first.type != DType::kFloat32) {
      stream.sum(terms, first.type, 1, lane.outward_scratch(), count, nullptr);
      sum = lane.outward_scratch();
    }
    stream.copy(sum, total + at, count * sizeof(float));
  }
}

void Staging::copy_to_host(Part& part, BusyStreams& busy) {
  for (std::size_t i = 0; i < part.values.size(); ++i) {
    TensorView& value = part.values[i];
    if (on_host(value)) continue;
    HostCopy& copy = host_copies_[{part.key->number, i}];
    if (copy.memory.bytes().empty()) {
      copy.memory = Mapping::anonymous(value.count * sizeof(float));
      copy.pin = value.device->pin(copy.memory.bytes());
    }
    Stream& stream = lanes_->of(*value.device).outward();
    stream.copy(value.data, copy.memory.bytes().data(), value.count * size_of(value.type));
    busy.insert(&stream);
    value = {copy.memory.bytes().data(), value.count, value.type};
  }
}

void Staging::end_gather(std::span<Part> parts) {
  for (Part& part : parts) {
    Transfer& transfer = part.transfer;
    const std::span<float> staging = part.key->staging;
    transfer.spare = staging.data();
    transfer.spare_place = arena_->locate(staging.data(), staging.size());
    if (transfer.has_values()) {
      if (transfer.source == nullptr) {
        sum_on_host(part.values, staging);
        transfer.source = staging.data();
      }
      transfer.source_place = arena_->locate(transfer.source, staging.size());
    }
    if (transfer.pulls()) {
      const auto direct = std::ranges::find_if(
          part.outputs, [&](const MutableTensorView& view) { return place_of(view).has_value(); });
      transfer.target =
          direct == part.outputs.end() ? staging.data() : static_cast<float*>(direct->data);
      transfer.target_place = arena_->locate(transfer.target, staging.size());
    }
  }
}

BusyStreams Staging::scatter(std::span<const Part> parts) {
  std::vector<Run<MutableTensorView>> runs;
  for (const Part& part : parts) {
    float* result = part.transfer.target;
    std::vector<MutableTensorView> on_devices;
    for (const MutableTensorView& output : part.outputs) {
      if (output.data == result) continue;
      if (output.device == nullptr) {
        narrow({result, output.count}, output.type, output.data);
      } else {
        on_devices.push_back(output);
      }
    }
    if (!on_devices.empty()) append(runs, std::move(on_devices), result);
  }
  BusyStreams busy;
  for (const auto& run : runs) {
    if (reduces_on_device_) {
      lanes_->broadcast(run.host, run.views, busy);
    } else {
      for (const auto& output : run.views) lanes_->broadcast(run.host, {&output, 1}, busy);
    }
  }
  return busy;
}

}  // namespace paceline
