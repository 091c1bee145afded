#pragma once

#include <cstdint>
#include <span>

#include "worker/data/image/raster.h"

namespace paceline {

// Decodes the first image of a PBM, PGM or PPM file, binary or plain. Throws DamagedData.
void decode_pnm(std::span<const std::uint8_t> file, Raster& raster);

}  // namespace paceline
