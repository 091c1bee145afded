#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes a GIF file's first frame with giflib. Throws DamagedData.
void decode_gif(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
