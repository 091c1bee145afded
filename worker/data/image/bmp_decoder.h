#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes a BMP file of Windows or OS/2: with a palette, run lengths or bit fields, or plain.
// Throws DamagedData.
void decode_bmp(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
