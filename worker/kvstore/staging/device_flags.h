#pragma once

#include <cstdint>
#include <deque>
#include <span>

#include "common/base/mapping.h"
#include "worker/device/device.h"

namespace paceline {

// A word that work on a device sets to tell the host of a bad value.
struct DeviceFlag {
  Stream* stream = nullptr;  // that all work on it goes to
  std::uint32_t* on_device = nullptr;
  std::uint32_t* on_host = nullptr;

  // As of the last fetch, once the stream has caught up.
  bool is_set() const { return *on_host != 0; }
  // Queues nothing unless it is set.
  void clear() const {
    if (is_set()) stream->zero(on_device, sizeof(std::uint32_t));
  }
};

// Queues the copies to the host: one for all flags that were added one after another.
void fetch_flags(std::span<const DeviceFlag> flags);

// The memory of one stream's flags. For one thread.
class DeviceFlags {
 public:
  // With room for the first few thousand. The stream's work ends before this does.
  DeviceFlags(Device& device, Stream& stream) : device_(&device), stream_(&stream) { grow(); }

  // It starts clear.
  DeviceFlag add();

 private:
  struct Block {
    Memory on_device;
    Mapping on_host;
    Memory pin;
  };

  void grow();

  Device* device_;
  Stream* stream_;
  std::deque<Block> blocks_;
  std::size_t used_ = 0;  // of the last block
};

}  // namespace paceline
