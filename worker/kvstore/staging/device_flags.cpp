#include "worker/kvstore/staging/device_flags.h"

namespace paceline {
namespace {

constexpr std::size_t kFlagsInBlock = 4096;

}  // namespace

void fetch_flags(std::span<const DeviceFlag> flags) {
  while (!flags.empty()) {
    const DeviceFlag& first = flags.front();
    std::size_t count = 1;
    while (count < flags.size() && flags[count].on_host == first.on_host + count) ++count;
    first.stream->copy(first.on_device, first.on_host, count * sizeof(std::uint32_t));
    flags = flags.subspan(count);
  }
}

void DeviceFlags::grow() {
  constexpr std::size_t kBytes = kFlagsInBlock * sizeof(std::uint32_t);
  Block block{device_->allocate(kBytes), Mapping::anonymous(kBytes)};
  block.pin = device_->pin(block.on_host.bytes());
  stream_->zero(block.on_device.get(), kBytes);
  blocks_.push_back(std::move(block));
  used_ = 0;
}

DeviceFlag DeviceFlags::add() {
  // The last word stays unused, so that flags of different blocks never adjoin.
  if (used_ == kFlagsInBlock - 1) grow();
  const Block& block = blocks_.back();
  const std::size_t index = used_++;
  return {stream_, reinterpret_cast<std::uint32_t*>(block.on_device.get()) + index,
          reinterpret_cast<std::uint32_t*>(block.on_host.bytes().data()) + index};
}

}  // namespace paceline
