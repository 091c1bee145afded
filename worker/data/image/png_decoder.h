#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes a PNG file of any kind with libpng. Throws DamagedData.
void decode_png(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
