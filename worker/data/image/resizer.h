#pragma once

#include <vector>

#include "worker/data/image/geometry.h"
#include "worker/data/image/pixels.h"
#include "worker/data/image/resize_kernel.h"

namespace paceline {

// `box` of an image is resized to `output`, of which `part` is wanted. A pixel has the same value
// whichever part it is computed in.
struct Resizing {
  Box box;
  Size output;
  Rect part = {0, 0, output.width, output.height};
};

// The pixels of an image that a resizing reads: those under the part, and the filter's reach.
Rect resize_footprint(const Resizing& resizing, Size image);

// Antialiased bilinear resizing, with the filter of Pillow's BILINEAR. It keeps its tables between
// calls, so one thread uses it at a time.
class Resizer {
 public:
  // `from` covers the footprint. `to` has the size of the part, and the same channels (1 or 3).
  void resize(const Patch& from, const Resizing& resizing, MutablePixels to, bool mirror);

 private:
  AxisFilter across_;
  AxisFilter down_;
  std::vector<float> scratch_;
};

}  // namespace paceline
