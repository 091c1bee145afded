#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>

#include "common/base/random.h"
#include "worker/device/cpu/cpu_device.h"

namespace paceline::test {

// A CPU device whose streams stall at random, so that a missing wait gives a wrong answer.
inline std::unique_ptr<Device> make_late_device(int index, bool shares_host_memory) {
  const auto stall = [index, calls = std::make_shared<std::atomic<std::uint64_t>>()] {
    if (derive_seed(index, ++*calls) % 4 != 0) return;
    std::this_thread::sleep_for(std::chrono::microseconds(400));
  };
  return make_cpu_device({index, 1, shares_host_memory, stall});
}

}  // namespace paceline::test
