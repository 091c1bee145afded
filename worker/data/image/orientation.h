#pragma once

#include "worker/data/image/geometry.h"
#include "worker/data/image/pixels.h"
#include "worker/data/image/resizer.h"

namespace paceline {

// How an image's stored pixels are made upright: they are flipped, and then transposed.
struct Orientation {
  bool flip_x = false;  // left to right
  bool flip_y = false;
  bool transpose = false;

  // EXIF's numbers run from 1 to 8. Any other stands for an upright image.
  static Orientation from_exif(int number);

  bool is_upright() const { return *this == Orientation{}; }

  // With a flip from left to right after it.
  Orientation mirrored() const { return {flip_x != !transpose, flip_y != transpose, transpose}; }

  // The upright size for the stored one, and the other way round.
  Size turned(Size size) const { return transpose ? Size{size.height, size.width} : size; }

  // The resizing of a stored image whose result, once turned, is that of `upright`.
  Resizing before_turning(const Resizing& upright, Size stored) const;

  // `to` has the turned size of `from`, and the same channels.
  void turn(Pixels from, MutablePixels to) const;

  bool operator==(const Orientation&) const = default;
};

}  // namespace paceline
