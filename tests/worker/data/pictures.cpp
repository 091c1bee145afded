#include "tests/worker/data/pictures.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/error.h"

namespace paceline::test {
namespace {

struct Tap {
  std::size_t index;
  double weight;
};

std::vector<Tap> triangle(double start, double length, int outputs, int output, int size) {
  const double step = length / outputs;
  const double centre = start + (output + 0.5) * step;
  std::vector<Tap> taps;
  for (int i = 0; i < size; ++i) {
    const double weight = 1 - std::abs(i + 0.5 - centre) / std::max(step, 1.0);
    if (weight > 0) taps.push_back({static_cast<std::size_t>(i), weight});
  }
  return taps;
}

}  // namespace

Bytes noise(std::size_t count, Random& random) {
  Bytes bytes(count);
  for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random.bits());
  return bytes;
}

Bytes picture(ImageShape shape, Random& random) {
  const double phase = random.uniform(0, 6);
  Bytes bytes;
  for (int y = 0; y < shape.height; ++y) {
    for (int x = 0; x < shape.width; ++x) {
      const double shared = 40 * std::sin(0.21 * x + 0.13 * y) + random.uniform(-3, 3);
      for (int c = 0; c < shape.channels; ++c) {
        const double own = 70 * std::sin(phase + 2 * c + 0.03 * x - 0.02 * (c + 1) * y);
        bytes.push_back(static_cast<std::uint8_t>(128 + shared + own));
      }
    }
  }
  return bytes;
}

Bytes turned_jpeg(ImageShape shape, const Bytes& upright, int orientation,
                  const JpegOptions& options) {
  const ImageShape turned = orientation < 5 ? shape : ImageShape{3, shape.width, shape.height};
  const int right = shape.width - 1;
  const int bottom = shape.height - 1;
  Bytes stored;
  for (int row = 0; row < turned.height; ++row) {
    for (int column = 0; column < turned.width; ++column) {
      // By EXIF's table of which sides the first row and the first column show.
      const std::array<std::array<int, 2>, 8> places = {{{column, row},
                                                         {right - column, row},
                                                         {right - column, bottom - row},
                                                         {column, bottom - row},
                                                         {row, column},
                                                         {right - row, column},
                                                         {right - row, bottom - column},
                                                         {row, bottom - column}}};
      const auto [x, y] = places[orientation - 1];
      const auto pixel = upright.begin() + (y * shape.width + x) * std::ptrdiff_t{3};
      stored.insert(stored.end(), pixel, pixel + 3);
    }
  }
  return with_exif(encode_jpeg(turned, stored, options), exif_orientation(orientation));
}

Bytes to_bytes(Pixels pixels) {
  Bytes bytes;
  for (int y = 0; y < pixels.height; ++y) {
    bytes.insert(bytes.end(), pixels.row(y), pixels.row(y) + pixels.row_bytes());
  }
  return bytes;
}

Bytes reference_resize(ImageShape shape, std::span<const std::uint8_t> pixels, Box box,
                       Size output) {
  Bytes bytes;
  for (int y = 0; y < output.height; ++y) {
    const auto rows = triangle(box.y, box.height, output.height, y, shape.height);
    for (int x = 0; x < output.width; ++x) {
      const auto columns = triangle(box.x, box.width, output.width, x, shape.width);
      for (int c = 0; c < shape.channels; ++c) {
        double sum = 0;
        double total = 0;
        for (const Tap& row : rows) {
          for (const Tap& column : columns) {
            const double weight = row.weight * column.weight;
            sum += weight * pixels[(row.index * shape.width + column.index) * shape.channels + c];
            total += weight;
          }
        }
        bytes.push_back(static_cast<std::uint8_t>(std::lround(sum / total)));
      }
    }
  }
  return bytes;
}

Difference difference(std::span<const std::uint8_t> a, std::span<const std::uint8_t> b) {
  if (a.size() != b.size()) fail("images of {} and {} bytes were compared", a.size(), b.size());
  Difference result;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const int distance = std::abs(a[i] - b[i]);
    result.mean += distance / static_cast<double>(a.size());
    result.most = std::max(result.most, distance);
  }
  return result;
}

void corrupt(Bytes& bytes, Random& random) {
  if (random.below(4) == 0) {
    bytes.resize(random.below(bytes.size()));
    return;
  }
  // Headers are short, and are where sizes are stated.
  const std::size_t reach = std::min<std::size_t>(bytes.size(), 16U << 2 * random.below(6));
  for (int i = between(random, 1, 3); i > 0; --i) {
    bytes[random.below(reach)] ^= static_cast<std::uint8_t>(between(random, 1, 255));
  }
}

}  // namespace paceline::test
