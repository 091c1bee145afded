#pragma once

#include <cstdint>
#include <vector>

#include "worker/data/image/pixels.h"

namespace paceline {

// Sets `file` to a PNG of grey or RGB pixels. Throws Error.
void compress_png(Pixels pixels, std::vector<std::uint8_t>& file);

}  // namespace paceline
