#include "worker/kvstore/staging/device_lanes.h"

#include "common/base/error_types.h"

namespace paceline {
namespace {

constexpr std::size_t kNarrowBytes = 2;

// Copies `count` elements of 16 bits between a dense array and chunks that are stored on the host.
void copy_narrow(Stream& stream, const void* from, void* to, std::uint64_t count, bool to_host) {
  constexpr std::size_t kDense = kChunkElements * kNarrowBytes;
  constexpr std::size_t kStored = kChunkElements * sizeof(float);
  const StridedRows rows{count / kChunkElements, kDense, to_host ? kDense : kStored,
                         to_host ? kStored : kDense};
  stream.copy_rows(from, to, rows);
  stream.copy(static_cast<const std::byte*>(from) + rows.count * rows.from_pitch,
              static_cast<std::byte*>(to) + rows.count * rows.to_pitch,
              count % kChunkElements * kNarrowBytes);
}

}  // namespace

// A device with memory of its own gets its scratch now, so that no step need allocate.
Lane::Lane(Device& device)
    : device_(&device),
      event_(device.make_event()),
      outward_(device.make_urgent_stream()),
      inward_(device.make_urgent_stream()) {
  if (device.shares_host_memory()) return;
  outward_scratch();
  outward_narrow_ = device.allocate(kSliceElements * kNarrowBytes);
  inward_scratch();
  flags();
}

DeviceFlags& Lane::flags() { return flags_ ? *flags_ : flags_.emplace(*device_, *outward_); }

const Lane::Scratch& Lane::inward_scratch() {
  if (!inward_scratch_.wide) {
    inward_scratch_ = {device_->allocate(kSliceElements * sizeof(float)),
                       device_->allocate(kSliceElements * kNarrowBytes)};
  }
  return inward_scratch_;
}

Stream& Lane::gate() {
  if (!gate_) gate_ = device_->make_stream();
  return *gate_;
}

float* Lane::outward_scratch(std::size_t number) {
  while (outward_scratch_.size() <= number) {
    outward_scratch_.push_back(device_->allocate(kSliceElements * sizeof(float)));
  }
  return reinterpret_cast<float*>(outward_scratch_[number].get());
}

void Lane::order(Stream& leader, Stream& follower) {
  if (&leader == &follower) return;
  leader.record(*event_);
  follower.wait(*event_);
}

void Lane::download(std::span<const void* const> terms, DType type, std::uint64_t count,
                    const Download& to) {
  const auto [host, stored, too_large] = to;
  const void* values = terms.front();
  if (terms.size() > 1 || (type != DType::kFloat32 && type != stored)) {
    float* total = device_->shares_host_memory() ? host : outward_scratch();
    outward_->sum(terms, type, 1, total, count);
    if (total == host) return;
    values = total;
    type = DType::kFloat32;
  }
  if (stored == DType::kFloat32) return outward_->copy(values, host, count * sizeof(float));
  if (type != stored) {
    if (too_large != nullptr) too_large->clear();
    outward_->narrow(static_cast<const float*>(values), stored, outward_narrow_.get(), count,
                     too_large != nullptr ? too_large->on_device : nullptr);
    if (too_large != nullptr) fetch_flags({too_large, 1});
    values = outward_narrow_.get();
  }
  copy_narrow(*outward_, values, host, count, true);
}

void Lane::deliver(const float* from, DType stored, const MutableTensorView& output) {
  if (stored == output.type) {
    if (stored != DType::kFloat32)
      return copy_narrow(*inward_, from, output.data, output.count, false);
    return inward_->copy(from, output.data, output.count * sizeof(float));
  }
  auto* wide = reinterpret_cast<float*>(inward_scratch().wide.get());
  void* narrowed = inward_scratch().narrow.get();
  if (stored != DType::kFloat32) {
    copy_narrow(*inward_, from, narrowed, output.count, false);
    return inward_->sum({&narrowed, 1}, stored, 1, static_cast<float*>(output.data), output.count);
  }
  for (std::uint64_t first = 0; first < output.count; first += kSliceElements) {
    const std::uint64_t count = std::min(kSliceElements, output.count - first);
    inward_->copy(from + first, wide, count * sizeof(float));
    inward_->narrow(wide, output.type, narrowed, count, nullptr);
    inward_->copy(narrowed, element_at(output, first), count * kNarrowBytes);
  }
}

void Lane::drain() {
  for (Stream* stream : {gate_.get(), outward_.get(), inward_.get()}) {
    try {
      if (stream != nullptr) stream->synchronize();
    } catch (const Error&) {
      continue;  // its callbacks have reported that
    }
  }
}

Lane& DeviceLanes::of(Device& device) { return lanes_.try_emplace(&device, device).first->second; }

void DeviceLanes::await(const Event& event, Stream& stream, BusyStreams& busy) {
  if (awaited_.emplace(&event, &stream).second) stream.wait(event);
  busy.insert(&stream);
}

template <typename View>
DeviceGroup* DeviceLanes::group_for(std::span<const View> views) {
  if (views.size() < 2 || std::ranges::count(views, nullptr, &View::device) > 0) return nullptr;
  if (members_.empty()) {
    for (const View& view : views) members_.push_back(view.device);
    Device& root = *members_.front();
    group_ = root.make_group(members_);
    // Now, so that the first reduction need not allocate.
    if (!root.shares_host_memory()) of(root).outward_scratch(members_.size() - 1);
  }
  return std::ranges::equal(members_, views, {}, {}, &View::device) ? group_.get() : nullptr;
}

void DeviceLanes::hold(std::span<const TensorView> values, BusyStreams& gates) {
  if (group_for(values) == nullptr) return;
  for (const TensorView& value : values) {
    if (value.ready != nullptr) await(*value.ready, of(*members_.front()).gate(), gates);
  }
}

std::vector<const void*> DeviceLanes::collect(Lane& root, std::span<const TensorView> values,
                                              std::uint64_t first, std::uint64_t count,
                                              BusyStreams& busy) {
  std::vector<const void*> terms;
  for (const TensorView& value : values) terms.push_back(element_at(value, first));
  const DType type = values.front().type;
  DeviceGroup* group = group_for(values);
  if (group != nullptr && type == DType::kFloat32 && values.front().device == &root.device()) {
    std::vector<Stream*> streams;
    for (const TensorView& value : values) streams.push_back(&of(*value.device).outward());
    busy.insert(streams.begin(), streams.end());
    group->reduce(streams, terms, root.outward_scratch(1), count);
    return {root.outward_scratch(1)};
  }
  std::size_t copies = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (values[i].device == &root.device()) continue;
    if (on_host(values[i]) && root.device().shares_host_memory()) continue;
    float* copy = root.outward_scratch(++copies);
    root.outward().copy(terms[i], copy, count * size_of(type));
    terms[i] = copy;
  }
  return terms;
}

void DeviceLanes::spread(std::span<const MutableTensorView> outputs, BusyStreams& busy) {
  const MutableTensorView& first = outputs.front();
  const std::size_t bytes = first.count * size_of(first.type);
  Lane& source = of(*first.device);
  std::vector<Stream*> streams;
  std::vector<void*> arrays;
  for (const MutableTensorView& output : outputs) {
    streams.push_back(&of(*output.device).inward());
    arrays.push_back(output.data);
    source.order(source.inward(), *streams.back());
  }
  busy.insert(streams.begin(), streams.end());
  if (DeviceGroup* group = group_for(outputs)) return group->broadcast(streams, arrays, bytes);
  for (std::size_t i = 1; i < outputs.size(); ++i) streams[i]->copy(first.data, arrays[i], bytes);
}

DeviceEvents DeviceLanes::mark(const BusyStreams& streams) {
  DeviceEvents events;
  for (auto& [device, lane] : lanes_) {
    for (Stream* stream : {&lane.outward(), &lane.inward()}) {
      if (streams.contains(stream))
        stream->record(*events.emplace(device, device->make_event())->second);
    }
  }
  return events;
}

void DeviceLanes::drain() {
  if (group_) group_->abort();
  for (auto& [device, lane] : lanes_) lane.drain();
}

}  // namespace paceline
