#include "worker/data/image/resizer.h"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// NOLINTNEXTLINE(bugprone-incorrect-roundings): every result below zero is then raised to it
int nearest_edge(double position) { return static_cast<int>(position + 0.5); }

// Resizing along one axis of `size` pixels. Pixel i covers the stretch from i to i + 1.
struct Axis {
  double start;
  double step;
  int first_output;
  int outputs;
  int size;
  double reach = std::max(step, 1.0);  // half the base of the triangular filter

  static Axis across(const Resizing& r, Size image) {
    return {r.box.x, r.box.width / r.output.width, r.part.x, r.part.width, image.width};
  }
  static Axis down(const Resizing& r, Size image) {
    return {r.box.y, r.box.height / r.output.height, r.part.y, r.part.height, image.height};
  }

  double centre(int i) const { return start + (first_output + i + 0.5) * step; }

  // The inputs of output i are those from begin(i) up to end(i), and never none.
  int begin(int i) const { return std::clamp(nearest_edge(centre(i) - reach), 0, size - 1); }
  int end(int i) const { return std::clamp(nearest_edge(centre(i) + reach), 1, size); }
  int inputs() const { return end(outputs - 1) - begin(0); }

  // The filter counts its inputs from begin(0).
  void build(AxisFilter& filter, bool reversed) const {
    filter.taps = 1;
    for (int i = 0; i < outputs; ++i) filter.taps = std::max(filter.taps, end(i) - begin(i));
    filter.first.resize(outputs);
    filter.weights.assign(static_cast<std::size_t>(outputs) * filter.taps, 0);
    const int origin = begin(0);
    const int last_first = end(outputs - 1) - filter.taps;
    for (int i = 0; i < outputs; ++i) {
      const std::size_t position = reversed ? outputs - 1 - i : i;
      const int from = begin(i);
      const int to = end(i);
      const int first = std::min(from, last_first);
      filter.first[position] = first - origin;
      const auto weight = [&, middle = centre(i)](int input) {
        return std::max(0.0, reach - std::abs(input + 0.5 - middle));
      };
      double total = 0;
      for (int input = from; input < to; ++input) total += weight(input);
      float* weights = &filter.weights[position * filter.taps];
      for (int input = from; input < to; ++input) {
        weights[input - first] = static_cast<float>(weight(input) / total);
      }
    }
  }
};

}  // namespace

Rect resize_footprint(const Resizing& resizing, Size image) {
  const Axis across = Axis::across(resizing, image);
  const Axis down = Axis::down(resizing, image);
  return {across.begin(0), down.begin(0), across.inputs(), down.inputs()};
}

void Resizer::resize(const Patch& from, const Resizing& resizing, MutablePixels to, bool mirror) {
  const auto& [box, output, part] = resizing;
  if (box == Box{std::floor(box.x), std::floor(box.y), 1.0 * output.width, 1.0 * output.height}) {
    const Rect crop{static_cast<int>(box.x) + part.x, static_cast<int>(box.y) + part.y, part.width,
                    part.height};
    copy_pixels(from.part(crop), to, mirror);
    return;
  }
  Axis::across(resizing, from.image).build(across_, mirror);
  Axis::down(resizing, from.image).build(down_, false);
  apply_filters(from.part(resize_footprint(resizing, from.image)), across_, down_, to, scratch_);
}

}  // namespace paceline
