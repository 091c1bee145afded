#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "worker/device/device.h"
#include "worker/kvstore/exchange/slice.h"
#include "worker/kvstore/staging/device_flags.h"
#include "worker/kvstore/tensor_view.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

// Streams on which work was queued, and which must catch up before the next stage.
using BusyStreams = std::set<Stream*>;

// A store's streams on one device, apart from the caller's own, so that neither waits in line
// behind the other.
class Lane {
 public:
  explicit Lane(Device& device);

  Device& device() const { return *device_; }

  Stream& outward() { return *outward_; }  // reduction, and copies to the host
  Stream& inward() { return *inward_; }    // copies to the outputs
  Stream& gate();                          // only waits

  // Slices of float32, for work on the outward stream. Those from 1 receive from other devices.
  float* outward_scratch(std::size_t number = 0);

  // Makes later work on `follower` wait for what is queued on `leader`, one of this lane's streams.
  void order(Stream& leader, Stream& follower);

  DeviceFlags& flags();  // of the outward stream

  struct Download {
    float* host = nullptr;                  // starts at a chunk
    DType stored = DType::kFloat32;         // see stored_chunk.h
    const DeviceFlag* too_large = nullptr;  // unless null: as for Stream::narrow, and fetched
  };
  // Queues on the outward stream: the host gets the sum of `terms`, which are on this device and
  // hold at most a slice.
  void download(std::span<const void* const> terms, DType type, std::uint64_t count,
                const Download& to);

  // Queues on the inward stream: `output` = `from`. That is float32 on the host or on this device,
  // or else at most a slice on the host, stored as for `download`. An output of 16 bits then has
  // the same type.
  void deliver(const float* from, DType stored, const MutableTensorView& output);

  // Blocks until its streams are idle, whether or not they have failed.
  void drain();

 private:
  // Both hold a slice, the first in float32 and the second in 16 bits.
  struct Scratch {
    Memory wide;
    Memory narrow;
  };

  const Scratch& inward_scratch();

  Device* device_;
  std::vector<Memory> outward_scratch_;
  Memory outward_narrow_;
  Scratch inward_scratch_;
  std::optional<DeviceFlags> flags_;
  std::unique_ptr<Event> event_;
  std::unique_ptr<Stream> outward_;
  std::unique_ptr<Stream> inward_;
  std::unique_ptr<Stream> gate_;
};

// The lanes of all devices that a store has met. For one thread.
class DeviceLanes {
 public:
  Lane& of(Device& device);

  // Makes the outward stream of each view's device, and of `also` if given, wait until it is ready.
  template <typename View>
  void await_ready(const std::vector<View>& views, Lane* also, BusyStreams& busy) {
    for (const View& view : views) {
      if (view.ready == nullptr) continue;
      await(*view.ready, of(*view.device).outward(), busy);
      if (also != nullptr) await(*view.ready, also->outward(), busy);
    }
  }

  // The same for the gates, if the devices form a group; otherwise it queues nothing. A group runs
  // its operations in one order, so a reduction that was queued long before its values are ready
  // would hold up every broadcast.
  void hold(std::span<const TensorView> values, BusyStreams& gates);

  // Forgets which events have been waited for, as they may be recorded again.
  void begin_call() { awaited_.clear(); }

  // Makes elements [first, first + count) of `values`, at most a slice, readable for `root`'s
  // outward stream, which has waited until they are ready. Returns terms for Stream::sum, in the
  // values' type and valid until the next call: the values, copies of them, or their sum.
  std::vector<const void*> collect(Lane& root, std::span<const TensorView> values,
                                   std::uint64_t first, std::uint64_t count, BusyStreams& busy);

  // Copies the first output to the others, after what is queued on its inward stream.
  void spread(std::span<const MutableTensorView> outputs, BusyStreams& busy);

  // Events that follow what is queued on `streams`.
  DeviceEvents mark(const BusyStreams& streams);

  // Blocks until no stream touches anybody's memory. No other call follows.
  void drain();

 private:
  void await(const Event& event, Stream& stream, BusyStreams& busy);

  // The first list of several devices that a store meets becomes its group, if they can form one.
  // Null for any other list.
  template <typename View>
  DeviceGroup* group_for(std::span<const View> views);

  std::map<Device*, Lane> lanes_;
  std::set<std::pair<const Event*, Stream*>> awaited_;
  std::vector<Device*> members_;
  std::unique_ptr<DeviceGroup> group_;
};

// Whether the host's own code can reach the tensor.
template <typename View>
bool on_host(const View& view) {
  return view.device == nullptr || view.device->shares_host_memory();
}

// Elements `first` onwards of a tensor.
template <typename Void>
auto* element_at(const BasicTensorView<Void>& view, std::uint64_t first) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(view.data) + first * size_of(view.type);
}

template <typename View>
std::vector<View> slices_of(std::vector<View> views, Extent extent) {
  for (View& view : views) {
    view.data = element_at(view, extent.offset);
    view.count = extent.count;
  }
  return views;
}

// If each of `next` starts where its counterpart in `run` ends, in the same allocation, lengthens
// `run` by it. Tensors that adjoin then cost the device calls of one.
template <typename View>
bool extend(std::vector<View>& run, const std::vector<View>& next) {
  const auto adjoins = [](const View& before, const View& after) {
    return before.device == after.device && before.type == after.type &&
           element_at(before, before.count) == after.data &&
           (before.device == nullptr ||
            before.device->in_one_allocation(before.data,
                                             (before.count + after.count) * size_of(before.type)));
  };
  if (!std::ranges::equal(run, next, adjoins)) return false;
  for (View& view : run) view.count += next.front().count;
  return true;
}

}  // namespace paceline
