#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "common/base/error.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline {

// Throws Error unless each of `views` is a usable tensor of `count` elements, all of one type.
template <typename View>
void check_tensors(const std::string& key, std::uint64_t count, std::span<const View> views) {
  for (const View& view : views) {
    if (view.count != count) {
      fail("key '{}' has {} elements, but a tensor for it has {}", key, count, view.count);
    }
    const auto address = reinterpret_cast<std::uintptr_t>(view.data);
    if (count > 0 && (address == 0 || address % size_of(view.type) != 0)) {
      fail("a tensor for key '{}' is null or misaligned", key);
    }
    if (view.type != views.front().type) fail("the tensors for key '{}' differ in type", key);
    if (view.ready != nullptr && view.device == nullptr) {
      fail("a tensor for key '{}' has an event but no device", key);
    }
  }
}

}  // namespace paceline
