#pragma once

#include <cstdint>
#include <vector>

#include "worker/data/image/pixels.h"

namespace paceline {

// Sets `file` to a baseline JPEG of RGB pixels, with no metadata. Throws Error.
void compress_jpeg(Pixels rgb, int quality, std::vector<std::uint8_t>& file);

}  // namespace paceline
