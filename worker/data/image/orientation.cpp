#include "worker/data/image/orientation.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace paceline {
namespace {

// Where a Box or a Rect of the upright image lies in the stored one.
template <typename Area>
Area as_stored(Area area, Size stored, Orientation orientation) {
  if (orientation.transpose) area = {area.y, area.x, area.height, area.width};
  if (orientation.flip_x) area.x = stored.width - area.x - area.width;
  if (orientation.flip_y) area.y = stored.height - area.y - area.height;
  return area;
}

}  // namespace

Orientation Orientation::from_exif(int number) {
  return {.flip_x = number == 2 || number == 3 || number == 7 || number == 8,
          .flip_y = number == 3 || number == 4 || number == 6 || number == 7,
          .transpose = number >= 5 && number <= 8};
}

Resizing Orientation::before_turning(const Resizing& upright, Size stored) const {
  const Size output = turned(upright.output);
  return {as_stored(upright.box, stored, *this), output, as_stored(upright.part, output, *this)};
}

void Orientation::turn(Pixels from, MutablePixels to) const {
  const std::uint8_t* corner = from.row(flip_y ? from.height - 1 : 0) +
                               (flip_x ? from.row_bytes() - from.channels : std::size_t{0});
  const std::ptrdiff_t across = flip_x ? -from.channels : from.channels;
  const std::ptrdiff_t down = static_cast<std::ptrdiff_t>(from.stride) * (flip_y ? -1 : 1);
  const std::ptrdiff_t step_x = transpose ? down : across;
  const std::ptrdiff_t step_y = transpose ? across : down;
  for (int y = 0; y < to.height; ++y) {
    std::uint8_t* out = to.row(y);
    for (int x = 0; x < to.width; ++x) {
      const std::uint8_t* in = corner + (y * step_y + x * step_x);
      if (to.channels == 1) {
        *out++ = *in;
      } else {
        out = std::copy_n(in, 3, out);
      }
    }
  }
}

}  // namespace paceline
