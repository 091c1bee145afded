#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "worker/device/device.h"

namespace paceline {

// Memory for temporaries. It grows to the largest request, and so settles by the first step's end.
class Scratch {
 public:
  explicit Scratch(std::function<Memory(std::size_t)> allocate) : allocate_(std::move(allocate)) {}

  // Growing loses the contents, and makes earlier results invalid. On a GPU it waits for all work.
  std::byte* reserve(std::size_t bytes) {
    if (bytes > bytes_) {
      memory_.reset();
      bytes_ = 0;
      memory_ = allocate_(bytes);
      bytes_ = bytes;
    }
    return memory_.get();
  }

  float* floats(std::size_t count) {
    return reinterpret_cast<float*>(reserve(count * sizeof(float)));
  }

 private:
  std::function<Memory(std::size_t)> allocate_;
  Memory memory_;
  std::size_t bytes_ = 0;
};

}  // namespace paceline
