#pragma once

// Made-up images, and the plain arithmetic that the fast paths are compared with.

#include <cstdint>
#include <span>

#include "common/base/random.h"
#include "tests/worker/data/sample_files.h"
#include "worker/data/image/geometry.h"
#include "worker/data/image/pixels.h"
#include "worker/image_shape.h"

namespace paceline::test {

// Uniform from `low` to `high`, both included.
inline int between(Random& random, int low, int high) {
  return low + static_cast<int>(random.below(high - low + 1));
}

Bytes noise(std::size_t count, Random& random);

// Waves that differ in each channel, with a little noise: JPEG keeps it about as well as a photo.
Bytes picture(ImageShape shape, Random& random);

// What a camera stores for these RGB pixels under an EXIF orientation from 1 to 8.
Bytes turned_jpeg(ImageShape shape, const Bytes& upright, int orientation,
                  const JpegOptions& options = {});

Bytes to_bytes(Pixels pixels);

// `box` of an HWC image under a triangular filter, straight from its definition.
Bytes reference_resize(ImageShape shape, std::span<const std::uint8_t> pixels, Box box,
                       Size output);

struct Difference {
  double mean = 0;
  int most = 0;
};

// Of absolute values. Throws unless the sizes are equal.
Difference difference(std::span<const std::uint8_t> a, std::span<const std::uint8_t> b);

// Changes a few bytes, or cuts the end off.
void corrupt(Bytes& bytes, Random& random);

}  // namespace paceline::test
