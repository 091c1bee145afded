#pragma once

#include "worker/data/dataset/dataset.h"

namespace paceline {

// Instruments store 8, 10 or 12 bits in 16, which scaling to 8 bits leaves nearly black. No file
// says so, and one image may just be dark. So this decodes a few from all over the data set, and
// throws Error if most have 16 bits, and none of those uses more than 12.
void check_bit_depth(const Dataset& dataset);

}  // namespace paceline
