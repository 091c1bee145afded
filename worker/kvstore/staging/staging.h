#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "worker/kvstore/staging/arena.h"
#include "worker/kvstore/staging/device_lanes.h"
#include "worker/kvstore/staging/key_call.h"
#include "worker/kvstore/staging/pinned_pages.h"
#include "worker/kvstore/staging/residuals.h"

namespace paceline {

// Moves tensors, slice by slice, between the caller's memory and the one array for each key that
// travels. Float32 tensors in the arena are used where they lie. Between a GPU and the host, values
// take 16 bits if they have no more on the GPU or on the wire. For one thread.
class Staging {
 public:
  Staging(bool reduces_on_device, const Arena& arena, DeviceLanes& lanes, Residuals& residuals)
      : reduces_on_device_(reduces_on_device),
        arena_(&arena),
        lanes_(&lanes),
        residuals_(&residuals) {}

  // Streams that must catch up before `begin`; see DeviceLanes::hold.
  BusyStreams hold(std::span<const KeyCall> calls);

  // Chooses each call's buffers, and has the returned streams wait for the ready events.
  BusyStreams begin(std::span<KeyCall> calls);

  // Queues the devices' share of bringing the values in, and adds to `busy`.
  void begin_gather(std::span<const KeySlice> slices, BusyStreams& busy);

  // Once those streams have caught up: does the host's share, and returns the slice's transfer.
  Transfer end_gather(const KeySlice& slice);

  // Fills the outputs from the transfers' targets. Those on devices are done once the streams are.
  BusyStreams scatter(std::span<const KeySlice> slices);

 private:
  struct HostCopy {
    Mapping memory;
    Memory pin;
  };

  template <typename View>
  bool lies_in_arena(const View& view) const;
  bool sums_on_device(const KeyCall& call) const;
  template <typename Float>
  HostArray<Float> host_array(Float* data, std::uint64_t count) const {
    return {data, arena_->locate(data, count)};
  }
  KeyCall::Gather choose_gather(const KeyCall& call) const;
  HostArray<const float> choose_source(const KeyCall& call) const;
  HostArray<float> choose_target(const KeyCall& call) const;
  void pin(std::span<const KeyCall> calls);
  void reduce_on_device(std::span<const TensorView> values, const Lane::Download& to,
                        BusyStreams& busy);
  const DeviceFlag& too_large(const KeySlice& slice);
  TensorView host_view(const KeyCall& call, std::size_t index);

  bool reduces_on_device_;
  const Arena* arena_;
  DeviceLanes* lanes_;
  Residuals* residuals_;
  PinnedPages pinned_;
  std::set<std::uint32_t> pulled_;                             // keys
  std::map<std::pair<Lane*, SliceId>, DeviceFlag> too_large_;  // for float16
  // For sums on the host of values that it cannot reach; by key, and index in the list.
  std::map<std::pair<std::uint32_t, std::size_t>, HostCopy> host_copies_;
};

}  // namespace paceline
