#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes a TIFF file's first page with libtiff. Throws DamagedData, which is UnsupportedImage for
// samples that have no one meaning as colours, such as floats or many bands.
void decode_tiff(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
