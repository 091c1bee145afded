#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "common/base/random.h"
#include "worker/device/device.h"

namespace paceline::selftest {

using Floats = std::vector<float>;

// Multiples of 1/128 in [-1, 1), which every type holds exactly.
inline Floats random_values(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random.below(256)) / 128 - 1;
  return values;
}

// An array on a device, followed by a margin that nothing may write. Every call waits for `stream`.
class DeviceArray {
 public:
  // Full of NaNs.
  DeviceArray(Device& device, Stream& stream, DType type, std::size_t count)
      : stream_(&stream), type_(type), count_(count), memory_(device.allocate(bytes() + kMargin)) {
    poison();
  }

  DeviceArray(Device& device, Stream& stream, DType type, const Floats& values)
      : DeviceArray(device, stream, type, values.size()) {
    std::vector<std::byte> raw(bytes());
    narrow(values, type, raw.data());
    set(std::span<const std::byte>(raw));
  }

  // Null if it is empty.
  template <typename T = void>
  T* data() const {
    return count_ == 0 ? nullptr : reinterpret_cast<T*>(memory_.get());
  }

  template <typename T>
  void set(std::span<const T> raw) {
    stream_->copy(raw.data(), memory_.get(), raw.size_bytes());
    stream_->synchronize();
  }

  // The device doubles a small piece, which is far quicker than to upload a large array.
  void poison() {
    const std::size_t total = bytes() + kMargin;
    std::size_t done = std::min<std::size_t>(total, 1 << 20);
    set<std::byte>(std::vector(done, kPoison));
    for (; done < total; done *= 2) {
      stream_->copy(memory_.get(), memory_.get() + done, std::min(done, total - done));
    }
    stream_->synchronize();
  }

  // Fills `to` with the bytes from `offset` on.
  void read(std::size_t offset, std::span<std::byte> to) const {
    if (!to.empty()) stream_->copy(memory_.get() + offset, to.data(), to.size());
    stream_->synchronize();
  }

  // Throws Error if the margin was written.
  void check_margin() const {
    std::vector<std::byte> margin(kMargin);
    read(bytes(), margin);
    if (std::ranges::count(margin, kPoison) != kMargin) {
      fail("something was written beyond an array of {} elements", count_);
    }
  }

  // Also checks the margin.
  std::vector<std::byte> raw() const {
    check_margin();
    std::vector<std::byte> all(bytes());
    read(0, all);
    return all;
  }

  Floats values() const {
    Floats wide(count_);
    widen(raw().data(), type_, wide);
    return wide;
  }

 private:
  static constexpr std::ptrdiff_t kMargin = 256;
  static constexpr std::byte kPoison{0xff};

  std::size_t bytes() const { return count_ * size_of(type_); }

  Stream* stream_;
  DType type_;
  std::size_t count_;
  Memory memory_;
};

}  // namespace paceline::selftest
