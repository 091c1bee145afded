#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "worker/data/image/geometry.h"
#include "worker/data/image/pixels.h"

namespace paceline {

// Decodes PNG files of any kind with libpng, for one thread at a time. Alpha is dropped, and 16
// bits are scaled to 8. A bad file throws DamagedData, after which the decoder can open the next.
class PngDecoder {
 public:
  PngDecoder();
  ~PngDecoder();

  // Reads the header. `file` must last until decode() returns.
  Size open(std::span<const std::uint8_t> file);

  // The whole image, as grey or RGB. Call it once for each open(); the pixels last until the next.
  Pixels decode();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
