#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/base/mapping.h"
#include "worker/image_shape.h"

namespace paceline {

// The arrays of several batches, in one page-aligned block that is resident from the start.
class BatchBuffers {
 public:
  // Each array has room for a full batch, and is aligned to 256 bytes.
  struct Arrays {
    std::uint8_t* images = nullptr;
    std::int32_t* labels = nullptr;
    std::uint64_t* seeds = nullptr;
    std::uint64_t* ids = nullptr;
  };

  // Saturates, where the size is absurd.
  static std::uint64_t bytes_needed(ImageShape shape, int batch, int slots);

  // Throws Error if the block does not fit in memory.
  BatchBuffers(ImageShape shape, int batch, int slots);

  Arrays arrays(int slot) const;
  std::span<std::byte> block() const { return block_.bytes(); }

 private:
  ImageShape shape_;
  int batch_;
  Mapping block_;
};

}  // namespace paceline
