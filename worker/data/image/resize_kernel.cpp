#include "worker/data/image/resize_kernel.h"

#include <cstddef>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/data/image/resize_kernel.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include <hwy/highway.h>

// Each output row is blended from whole input rows first, which suits wide vectors, and only then
// filtered across. Compiled without fused multiply-add, so that all paths round alike.

HWY_BEFORE_NAMESPACE();
namespace paceline::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// One pixel is held in four lanes. Those beyond its channels carry values that are never used.
constexpr std::size_t kPixelLanes = 4;

// In these functions a positive kTaps is the filter's tap count, known to the compiler.

template <int kTaps>
HWY_INLINE void blend_rows(Pixels from, const AxisFilter& down, std::size_t y,
                           float* HWY_RESTRICT blended) {
  const int taps = kTaps > 0 ? kTaps : down.taps;
  const float* weights = &down.weights[y * taps];
  const std::uint8_t* top = from.row(down.first[y]);
  const auto blend = [&](auto tag, std::size_t i) HWY_ATTR {
    const hn::Rebind<std::uint8_t, decltype(tag)> bytes;
    const hn::Rebind<std::int32_t, decltype(tag)> ints;
    auto sum = hn::Zero(tag);
    for (int t = 0; t < taps; ++t) {
      const auto values = hn::PromoteTo(ints, hn::LoadU(bytes, top + t * from.stride + i));
      sum = hn::Add(sum, hn::Mul(hn::Set(tag, weights[t]), hn::ConvertTo(tag, values)));
    }
    hn::StoreU(sum, tag, blended + i);
  };
  const hn::ScalableTag<float> wide;
  const std::size_t lanes = hn::Lanes(wide);
  const std::size_t count = from.row_bytes();
  if (count < lanes) {
    for (std::size_t i = 0; i < count; ++i) blend(hn::CappedTag<float, 1>(), i);
    return;
  }
  for (std::size_t i = 0; i + lanes < count; i += lanes) blend(wide, i);
  blend(wide, count - lanes);
}

template <int kTaps>
HWY_INLINE void filter_across(const float* HWY_RESTRICT blended, const AxisFilter& across,
                              std::size_t channels, float* HWY_RESTRICT filtered) {
  const int taps = kTaps > 0 ? kTaps : across.taps;
  const hn::CappedTag<float, kPixelLanes> tag;
  const float* weights = across.weights.data();
  for (const int first : across.first) {
    const float* in = blended + first * channels;
    for (std::size_t c = 0; c < kPixelLanes; c += hn::Lanes(tag)) {
      auto sum = hn::Mul(hn::Set(tag, weights[0]), hn::LoadU(tag, in + c));
      for (int t = 1; t < taps; ++t) {
        sum =
            hn::Add(sum, hn::Mul(hn::Set(tag, weights[t]), hn::LoadU(tag, in + t * channels + c)));
      }
      hn::StoreU(sum, tag, filtered + c);
    }
    weights += taps;
    filtered += channels;
  }
}

HWY_INLINE void round_to_bytes(const float* HWY_RESTRICT values, std::size_t count,
                               std::uint8_t* HWY_RESTRICT out) {
  const hn::ScalableTag<float> tag;
  const hn::Rebind<std::uint8_t, decltype(tag)> bytes;
  const hn::Rebind<std::int32_t, decltype(tag)> ints;
  std::size_t i = 0;
  for (; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    const auto raised = hn::Add(hn::LoadU(tag, values + i), hn::Set(tag, 0.5F));
    hn::StoreU(hn::DemoteTo(bytes, hn::ConvertTo(ints, raised)), bytes, out + i);
  }
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): no value is negative
  for (; i < count; ++i) out[i] = static_cast<std::uint8_t>(values[i] + 0.5F);
}

// Reductions by up to 2, which are most of them, have 2 to 4 taps.
template <typename Call>
HWY_INLINE void with_known_taps(int taps, Call call) {
  switch (taps) {
    case 2:
      return call(std::integral_constant<int, 2>());
    case 3:
      return call(std::integral_constant<int, 3>());
    case 4:
      return call(std::integral_constant<int, 4>());
    default:
      return call(std::integral_constant<int, 0>());
  }
}

void filter_image(Pixels from, const AxisFilter& across, const AxisFilter& down, MutablePixels to,
                  std::vector<float>& scratch) {
  scratch.assign(from.row_bytes() + to.row_bytes() + 2 * kPixelLanes, 0);
  float* blended = scratch.data();
  float* filtered = blended + from.row_bytes() + kPixelLanes;
  for (int y = 0; y < to.height; ++y) {
    with_known_taps(down.taps, [&](auto taps) HWY_ATTR {
      blend_rows<decltype(taps)::value>(from, down, y, blended);
    });
    with_known_taps(across.taps, [&](auto taps) HWY_ATTR {
      filter_across<decltype(taps)::value>(blended, across, to.channels, filtered);
    });
    round_to_bytes(filtered, to.row_bytes(), to.row(y));
  }
}

}  // namespace paceline::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline {

HWY_EXPORT(filter_image);

void apply_filters(Pixels from, const AxisFilter& across, const AxisFilter& down, MutablePixels to,
                   std::vector<float>& scratch) {
  HWY_DYNAMIC_DISPATCH(filter_image)(from, across, down, to, scratch);
}

}  // namespace paceline
#endif
