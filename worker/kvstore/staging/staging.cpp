#include "worker/kvstore/staging/staging.h"

#include <algorithm>

#include "common/protocol/chunk_layout.h"
#include "common/tensor/update_kernels.h"
#include "worker/kvstore/staging/tensor_checks.h"

namespace paceline {
namespace {

// One tensor on each device, and the host array that matches them.
template <typename View>
struct Run {
  std::vector<View> views;
  float* host = nullptr;
  DType stored = DType::kFloat32;
  const DeviceFlag* too_large = nullptr;
};

template <typename View>
void append(std::vector<Run<View>>& runs, Run<View> next) {
  Run<View>* last = runs.empty() ? nullptr : &runs.back();
  if (last == nullptr || last->stored != DType::kFloat32 || next.stored != DType::kFloat32 ||
      last->host + last->views.front().count != next.host || !extend(last->views, next.views)) {
    runs.push_back(std::move(next));
  }
}

// Small float32 tensors stay as they are: they are copied together, and need no kernel.
DType type_for_bus(DType own, DType wire, std::uint64_t count) {
  return own != DType::kFloat32 || count < kChunkElements ? own : wire;
}

// The first device among the views whose memory the host cannot reach, or null.
template <typename View>
Device* discrete_device(const std::vector<View>& views) {
  const auto found = std::ranges::find_if_not(views, on_host<View>);
  return found == views.end() ? nullptr : found->device;
}

// Whether the device may round a value that is too large, which must be refused.
bool may_not_fit(const KeyCall& call) {
  return call.buffers.source.type == DType::kFloat16 && !call.request.optimizer.skips_overflow &&
         (call.values.size() > 1 || call.values.front().type != DType::kFloat16);
}

void sum_on_host(std::span<const TensorView> values, std::span<float> total) {
  const DType type = values.front().type;
  const bool usable =
      type == DType::kFloat32 && std::ranges::all_of(values, is_aligned<TensorView>);
  if (values.size() == 1 && usable) {
    copy_streaming({static_cast<const float*>(values.front().data), total.size()}, total.data());
    return;
  }
  std::vector<float> widened(usable ? 0 : values.size() * kChunkElements);
  std::vector<Term> terms(values.size());
  for (std::uint64_t first = 0; first < total.size(); first += kChunkElements) {
    const std::uint64_t count = std::min<std::uint64_t>(kChunkElements, total.size() - first);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const void* from = element_at(values[i], first);
      if (!usable) {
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
bool Staging::lies_in_arena(const View& view) const {
  return view.type == DType::kFloat32 && on_host(view) && is_aligned(view) &&
         arena_->locate(view.data, view.count);
}

bool Staging::sums_on_device(const KeyCall& call) const {
  const auto& values = call.values;
  // A lone tensor needs no sum, so the store's type does not matter.
  return (reduces_on_device_ || (values.size() == 1 && !on_host(values.front()))) &&
         std::ranges::all_of(values, [](const TensorView& view) { return view.device != nullptr; });
}

BusyStreams Staging::hold(std::span<const KeyCall> calls) {
  BusyStreams gates;
  lanes_->begin_call();
  for (const KeyCall& call : calls) {
    if (call.request.has_values() && sums_on_device(call)) lanes_->hold(call.values, gates);
  }
  return gates;
}

BusyStreams Staging::begin(std::span<KeyCall> calls) {
  for (KeyCall& call : calls) {
    const KeyRequest& request = call.request;
    call.gather = choose_gather(call);
    call.buffers = {
        .source = request.has_values() ? choose_source(call) : HostArray<const float>(),
        .target = request.pulls() ? choose_target(call) : HostArray<float>(),
        .spare = host_array(call.key->staging.data(), call.key->count),
        .residual = request.coding == Coding::kTwoBit ? residuals_->of(*call.key).data() : nullptr};
  }
  pin(calls);
  BusyStreams busy;
  lanes_->begin_call();
  for (const KeyCall& call : calls) {
    const bool by_device = call.gather == KeyCall::Gather::kOnDevice;
    lanes_->await_ready(call.values, by_device ? &lanes_->of(*call.values.front().device) : nullptr,
                        busy);
    lanes_->await_ready(call.outputs, nullptr, busy);
  }
  return busy;
}

KeyCall::Gather Staging::choose_gather(const KeyCall& call) const {
  if (!call.request.has_values() || (call.values.size() == 1 && lies_in_arena(call.values[0]))) {
    return KeyCall::Gather::kNowhere;
  }
  return sums_on_device(call) ? KeyCall::Gather::kOnDevice : KeyCall::Gather::kOnHost;
}

HostArray<const float> Staging::choose_source(const KeyCall& call) const {
  const TensorView& first = call.values.front();
  const bool in_place = call.gather == KeyCall::Gather::kNowhere;
  HostArray<const float> source = host_array(
      in_place ? static_cast<const float*>(first.data) : call.key->staging.data(), first.count);
  if (call.gather == KeyCall::Gather::kOnDevice && !on_host(first) && call.request.pushes()) {
    const Coding coding = call.request.coding;
    source.type = type_for_bus(
        call.values.size() == 1 ? first.type : DType::kFloat32,
        coding == Coding::kTwoBit ? DType::kFloat32 : static_cast<DType>(coding), first.count);
  }
  return source;
}

HostArray<float> Staging::choose_target(const KeyCall& call) const {
  const std::vector<MutableTensorView>& outputs = call.outputs;
  const auto direct =
      std::ranges::find_if(outputs, [&](const auto& view) { return lies_in_arena(view); });
  // Devices copy from the staging array, which is pinned.
  const bool in_place = direct != outputs.end() && discrete_device(outputs) == nullptr;
  HostArray<float> target = host_array(
      in_place ? static_cast<float*>(direct->data) : call.key->staging.data(), call.key->count);
  if (std::ranges::none_of(outputs, on_host<MutableTensorView>)) {
    target.type = type_for_bus(outputs.front().type, call.request.reply_type, call.key->count);
  }
  return target;
}

// A key that is only initialised and pulled once, as for a broadcast, is not worth pinning.
void Staging::pin(std::span<const KeyCall> calls) {
  Device* device = nullptr;
  std::vector<std::span<std::byte>> ranges;
  for (const KeyCall& call : calls) {
    Device* gpu = discrete_device(call.outputs);
    if (gpu == nullptr && call.gather == KeyCall::Gather::kOnDevice)
      gpu = discrete_device(call.values);
    if (gpu == nullptr) continue;
    const KeyRequest& request = call.request;
    if (request.pushes() || (request.pulls() && !pulled_.insert(request.key).second)) {
      device = gpu;
      ranges.push_back(std::as_writable_bytes(call.key->staging));
    }
  }
  if (device != nullptr) pinned_.cover(*device, std::move(ranges));
}

void Staging::begin_gather(std::span<const KeySlice> slices, BusyStreams& busy) {
  std::vector<Run<TensorView>> runs;
  for (const KeySlice& slice : slices) {
    const KeyCall& call = *slice.call;
    const Extent extent = slice.extent();
    if (call.gather == KeyCall::Gather::kOnDevice) {
      append(runs, {slices_of(call.values, extent), &call.key->staging[extent.offset],
                    call.buffers.source.type, may_not_fit(call) ? &too_large(slice) : nullptr});
    }
    for (std::size_t i = 0; call.gather == KeyCall::Gather::kOnHost && i < call.values.size();
         ++i) {
      const TensorView& value = call.values[i];
      if (on_host(value)) continue;
      Stream& stream = lanes_->of(*value.device).outward();
      stream.copy(element_at(value, extent.offset),
                  const_cast<std::byte*>(element_at(host_view(call, i), extent.offset)),
                  extent.count * size_of(value.type));
      busy.insert(&stream);
    }
  }
  for (const auto& run : runs)
    reduce_on_device(run.views, {run.host, run.stored, run.too_large}, busy);
}

const DeviceFlag& Staging::too_large(const KeySlice& slice) {
  Lane& lane = lanes_->of(*slice.call->values.front().device);
  const auto [place, is_new] =
      too_large_.try_emplace({&lane, {slice.call->key->number, slice.index}});
  if (is_new) place->second = lane.flags().add();
  return place->second;
}

void Staging::reduce_on_device(std::span<const TensorView> values, const Lane::Download& to,
                               BusyStreams& busy) {
  const TensorView& first = values.front();
  Lane& lane = lanes_->of(*first.device);
  busy.insert(&lane.outward());
  lane.download(lanes_->collect(lane, values, 0, first.count, busy), first.type, first.count, to);
}

// The value itself if the host can reach it, and otherwise the place for a copy.
TensorView Staging::host_view(const KeyCall& call, std::size_t index) {
  const TensorView& value = call.values[index];
  if (on_host(value)) return value;
  HostCopy& copy = host_copies_[{call.key->number, index}];
  if (copy.memory.bytes().empty()) {
    copy.memory = Mapping::anonymous(value.count * sizeof(float));
    copy.pin = value.device->pin(copy.memory.bytes());
  }
  return {copy.memory.bytes().data(), value.count, value.type};
}

Transfer Staging::end_gather(const KeySlice& slice) {
  const KeyCall& call = *slice.call;
  const Extent extent = slice.extent();
  const std::span<float> staging = call.key->staging.subspan(extent.offset, extent.count);
  Transfer transfer{call.request, call.buffers, slice.index};
  if (call.gather == KeyCall::Gather::kOnHost) {
    std::vector<TensorView> values;
    for (std::size_t i = 0; i < call.values.size(); ++i) values.push_back(host_view(call, i));
    sum_on_host(slices_of(std::move(values), extent), staging);
  }
  // Whoever rounds it on the host can then name the value. That all but ends the job, so it may
  // block.
  if (may_not_fit(call) && too_large(slice).is_set()) {
    transfer.buffers.source.type = DType::kFloat32;
    BusyStreams busy;
    reduce_on_device(slices_of(call.values, extent), {staging.data()}, busy);
    for (Stream* stream : busy) stream->synchronize();
  }
  return transfer;
}

BusyStreams Staging::scatter(std::span<const KeySlice> slices) {
  std::vector<Run<MutableTensorView>> runs;
  for (const KeySlice& slice : slices) {
    if (!slice.call->request.pulls()) continue;
    const HostArray<float>& target = slice.call->buffers.target;
    float* result = target.data + slice.extent().offset;
    std::vector<MutableTensorView> on_devices;
    for (const MutableTensorView& output : slices_of(slice.call->outputs, slice.extent())) {
      if (output.data == result) continue;
      if (output.device == nullptr) {
        narrow({result, output.count}, output.type, output.data);
      } else {
        on_devices.push_back(output);
      }
    }
    if (!on_devices.empty()) append(runs, {std::move(on_devices), result, target.type});
  }
  BusyStreams busy;
  for (const auto& run : runs) {
    const std::span outputs(run.views);
    // The result crosses to the first device once, and the others copy it from there.
    for (const auto& output : outputs.first(reduces_on_device_ ? 1 : outputs.size())) {
      Lane& lane = lanes_->of(*output.device);
      lane.deliver(run.host, run.stored, output);
      busy.insert(&lane.inward());
    }
    if (reduces_on_device_) lanes_->spread(outputs, busy);
  }
  return busy;
}

}  // namespace paceline
