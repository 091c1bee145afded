#pragma once

#include <cstddef>

namespace paceline {

// The size of one image or activation. In memory the order is height, width, channel.
struct ImageShape {
  int channels = 0;
  int height = 0;
  int width = 0;

  std::size_t size() const { return static_cast<std::size_t>(channels) * height * width; }
  bool operator==(const ImageShape&) const = default;
};

}  // namespace paceline
