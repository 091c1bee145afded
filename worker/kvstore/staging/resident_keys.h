#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "worker/kvstore/requests.h"
#include "worker/kvstore/staging/chunk_states.h"
#include "worker/kvstore/staging/resident_run.h"

namespace paceline {

// Keys whose weights and optimizer state never leave their device. It computes
// what a server with one worker would; on a CPU, bit for bit. For one thread.
class ResidentKeys {
 public:
  explicit ResidentKeys(DeviceLanes& lanes) : lanes_(&lanes) {}

  // Queues the reduction, the update and the copies to the outputs.
  BusyStreams begin(std::span<const KeyCall> calls);

  // Once those streams have caught up. Throws Error if a gradient was not finite. If it is a sum
  // over several devices, the key's slices before the bad one have then been updated.
  void end(std::span<const KeyCall> calls) const;

  // How many pushes of the key have begun.
  std::uint64_t pushes(const KeyInfo& key) const { return keys_.at(key.number).pushes; }

  // Calls that hand every key's weights to the exchange, which saves them. Optimizer state is
  // dropped, to make room.
  std::vector<KeyCall> hand_over();

  // Weights and state, as a server would hold them. Both block until the device has done its part,
  // and no call is under way.
  void copy_to(std::vector<States>& packets);
  void restore(const KeyInfo& key, const States& states);

  ResidentKey view(const KeyInfo& key) const;
  void set_updates(const KeyInfo& key, std::uint64_t updates);

 private:
  struct Resident {
    const KeyInfo* key = nullptr;
    Memory weights;
    std::vector<Memory> state;
    UpdateRule rule = UpdateRule::kAssign;
    std::uint64_t pushes = 0;
    std::uint64_t updates = 0;
    std::uint64_t under_rule = 0;
    DeviceFlag nonfinite;  // of the last gradient

    float* values() const { return reinterpret_cast<float*>(weights.get()); }
    // The weights, then the state.
    float* array(std::size_t index) const {
      return index == 0 ? values() : reinterpret_cast<float*>(state[index - 1].get());
    }
  };

  using Run = ResidentRun<const KeyCall>;

  void create(const KeyCall& call, Lane& lane);
  static void prepare_state(Resident& resident, const Optimizer& optimizer, Stream& stream);
  static void reserve_state(Resident& resident, std::size_t arrays, Stream& stream);
  WeightUpdate update_for(const KeyCall& call, Extent extent, const void* gradient,
                          DType type) const;
  void sum_and_update(const Run& run, BusyStreams& busy);
  void deliver(std::span<const KeyCall> calls, BusyStreams& busy);

  DeviceLanes* lanes_;
  std::map<std::uint32_t, Resident> keys_;
};

}  // namespace paceline
