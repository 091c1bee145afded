#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "common/tensor/dtype.h"

namespace paceline {

class Device;
class Event;

// Contiguous elements that somebody else owns.
template <typename Void>
struct BasicTensorView {
  Void* data = nullptr;
  std::uint64_t count = 0;
  DType type = DType::kFloat32;
  Device* device = nullptr;  // null: host memory. A device must outlive the store.
  // An event of `device`, already recorded. The store leaves the memory alone until it is reached.
  const Event* ready = nullptr;

  BasicTensorView() = default;
  BasicTensorView(Void* first, std::uint64_t size, DType dtype = DType::kFloat32,
                  Device* owner = nullptr, const Event* event = nullptr)
      : data(first), count(size), type(dtype), device(owner), ready(event) {}

  // From a vector, array or span of floats on the host. A temporary vector does not compile.
  template <std::ranges::contiguous_range Floats>
  requires std::ranges::borrowed_range<Floats> && std::same_as < std::ranges::range_value_t<Floats>,
  float > &&std::convertible_to<decltype(std::data(std::declval<Floats&>())), Void*>
          // NOLINTNEXTLINE(bugprone-forwarding-reference-overload): a view is no range
          BasicTensorView(Floats&& floats) : data(std::data(floats)),
  count(std::size(floats)) {}

  template <typename Other>
  requires std::is_const_v<Void> && std::same_as<Other, void> BasicTensorView(
      const BasicTensorView<Other>& other)
      : BasicTensorView(other.data, other.count, other.type, other.device, other.ready) {}
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

// One tensor, or a list with one for each device.
template <typename View>
struct PerDevice : std::vector<View> {
  PerDevice() = default;
  PerDevice(std::initializer_list<View> views) : std::vector<View>(views) {}

  template <typename Other>
  requires std::convertible_to<BasicTensorView<Other>, View> PerDevice(
      const std::vector<BasicTensorView<Other>>& views)
      : std::vector<View>(views.begin(), views.end()) {}

  template <std::convertible_to<View> One>
  // NOLINTNEXTLINE(bugprone-forwarding-reference-overload): a list of views is no view
  PerDevice(One&& one) : std::vector<View>(1, View(std::forward<One>(one))) {}
};

using Values = PerDevice<TensorView>;
using Outputs = PerDevice<MutableTensorView>;

}  // namespace paceline
