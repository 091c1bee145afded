#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "common/base/random.h"
#include "worker/data/augment/augmentation.h"
#include "worker/data/dataset/dataset.h"
#include "worker/data/image/image_decoder.h"
#include "worker/data/loader/image_cache.h"
#include "worker/image_shape.h"

namespace paceline {

// Takes samples from their stored form to the pixels that a network sees. It owns the buffers for
// that, so each thread has its own; nothing of one sample affects the next.
class SampleDecoder {
 public:
  // `dataset` and `cache` outlive the decoder, and `augmentation` is valid for `shape`. With a
  // cache, every crop is cut from the image at its kept size, so that neither the pixels nor the
  // damage that is noticed depend on what the cache holds.
  SampleDecoder(const Dataset& dataset, ImageShape shape, const Augmentation& augmentation,
                ImageCache* cache = nullptr);

  // Writes all of `out`, one HWC image. Throws DamagedData, which leaves naming the sample to the
  // caller, or another Error.
  void decode(std::uint64_t sample, Random random, std::span<std::uint8_t> out);

  // How long reads of image files have left this thread waiting, since the last call.
  Seconds take_time_blocked();
  std::uint64_t take_bytes_read();

 private:
  // Where a crop comes from, and where in the output it goes.
  struct Crop {
    Resizing resizing;
    MutablePixels to;
    bool mirror = false;
  };

  std::span<const std::uint8_t> read(std::uint64_t sample);
  std::optional<Crop> plan(Size image, Random& random, std::span<std::uint8_t> out) const;
  void render(std::uint64_t sample, Random& random, std::span<std::uint8_t> out);
  void render_through_cache(std::uint64_t sample, Random& random, std::span<std::uint8_t> out);
  Patch downsize(Size image, Size kept, Rect part);

  const Dataset& dataset_;
  ImageShape shape_;
  Augmentation augmentation_;
  ImageCache* cache_;
  std::vector<std::uint8_t> stored_;
  std::vector<std::uint8_t> downsized_;
  ImageDecoder image_;
  Resizer resizer_;
  Seconds blocked_{};
  std::uint64_t bytes_read_ = 0;
};

}  // namespace paceline
