#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "common/base/error.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline {

template <typename View>
bool is_aligned(const View& view) {
  return view.count == 0 || reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.type) == 0;
}

inline void check_count(const std::string& key, std::uint64_t count, std::uint64_t given) {
  if (given != count)
    fail("key '{}' has {} elements, but a tensor for it has {}", key, count, given);
}

// Throws Error unless each of `views` is a usable tensor of `count` elements, all of one type. On
// the host it may start at any byte, as one that is mapped from a file does.
template <typename View>
void check_tensors(const std::string& key, std::uint64_t count, std::span<const View> views) {
  for (const View& view : views) {
    check_count(key, count, view.count);
    if (count > 0 && (view.data == nullptr || (view.device != nullptr && !is_aligned(view)))) {
      fail("a tensor for key '{}' is null or misaligned", key);
    }
    if (view.type != views.front().type) fail("the tensors for key '{}' differ in type", key);
    if (view.ready != nullptr && view.device == nullptr) {
      fail("a tensor for key '{}' has an event but no device", key);
    }
  }
}

}  // namespace paceline
