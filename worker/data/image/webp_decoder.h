#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes a WebP file, or an animation's first frame, with libwebp. Throws DamagedData.
void decode_webp(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
