#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>

namespace paceline::cuda {

// Where this module's GPU allocations and pinned ranges begin and end. CUDA refuses a copy that
// crosses such a bound, even if the memory on both sides adjoins. Any thread may call.
class AllocationBounds {
 public:
  static AllocationBounds& all() {
    static AllocationBounds bounds;
    return bounds;
  }

  void add(const void* block, std::size_t bytes) {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    begins_[address(block) + bytes] = address(block);
  }

  void remove(const void* block, std::size_t bytes) {
    if (bytes == 0) return;
    const std::scoped_lock lock(mutex_);
    begins_.erase(address(block) + bytes);
  }

  // How many of the `bytes` from `first` on lie before the next bound.
  std::size_t reach(const void* first, std::size_t bytes) const {
    const std::scoped_lock lock(mutex_);
    const auto block = begins_.upper_bound(address(first));
    if (block == begins_.end()) return bytes;
    const auto [end, begin] = *block;
    return std::min<std::size_t>(bytes, (address(first) < begin ? begin : end) - address(first));
  }

  // Whether they lie in one block that was added.
  bool in_one_block(const void* first, std::size_t bytes) const {
    const std::scoped_lock lock(mutex_);
    const auto block = begins_.upper_bound(address(first));
    return block != begins_.end() && block->second <= address(first) &&
           bytes <= block->first - address(first);
  }

 private:
  static std::uintptr_t address(const void* memory) {
    return reinterpret_cast<std::uintptr_t>(memory);
  }

  mutable std::mutex mutex_;
  std::map<std::uintptr_t, std::uintptr_t> begins_;  // of the blocks, by their ends
};

}  // namespace paceline::cuda
