#include "worker/data/loader/sample_decoder.h"

#include <algorithm>
#include <utility>

#include "common/files/host_resources.h"

namespace paceline {

SampleDecoder::SampleDecoder(const Dataset& dataset, ImageShape shape,
                             const Augmentation& augmentation, ImageCache* cache)
    : dataset_(dataset),
      shape_(shape),
      augmentation_(augmentation),
      cache_(dataset.native_shape() ? nullptr : cache) {}

void SampleDecoder::decode(std::uint64_t sample, Random random, std::span<std::uint8_t> out) {
  if (cache_ != nullptr) {
    render_through_cache(sample, random, out);
  } else {
    render(sample, random, out);
  }
  jitter_colours(augmentation_.colour, out, shape_.channels, random);
}

Seconds SampleDecoder::take_time_blocked() { return std::exchange(blocked_, {}); }

std::uint64_t SampleDecoder::take_bytes_read() { return std::exchange(bytes_read_, 0); }

std::span<const std::uint8_t> SampleDecoder::read(std::uint64_t sample) {
  // A thread that lost its core during a read was not waiting for the disk.
  const std::uint64_t sleeps = thread_sleeps();
  const Time start = Clock::now();
  const std::span<const std::uint8_t> stored = dataset_.read(sample, stored_);
  const Seconds taken = Clock::now() - start;
  if (thread_sleeps() > sleeps) blocked_ += taken;
  bytes_read_ += stored.size();
  return stored;
}

std::optional<SampleDecoder::Crop> SampleDecoder::plan(Size image, Random& random,
                                                       std::span<std::uint8_t> out) const {
  const Size output{shape_.width, shape_.height};
  const CropPlan drawn = plan_crop(augmentation_, image, output, random);
  Rect target = drawn.target;
  const Size size{target.width, target.height};
  if (size != output) std::ranges::fill(out, static_cast<std::uint8_t>(augmentation_.fill));
  if (target.width == 0) return std::nullopt;
  if (drawn.mirror) target.x = output.width - target.x - target.width;
  return Crop{{drawn.source, size},
              MutablePixels::packed(out.data(), output, shape_.channels).part(target),
              drawn.mirror};
}

void SampleDecoder::render(std::uint64_t sample, Random& random, std::span<std::uint8_t> out) {
  const std::optional<ImageShape> raw = dataset_.native_shape();
  const Size image =
      raw ? image_.open(dataset_.read(sample, stored_), *raw) : image_.open(read(sample));
  if (const std::optional<Crop> crop = plan(image, random, out)) {
    image_.render(crop->resizing, crop->to, crop->mirror);
  }
}

void SampleDecoder::render_through_cache(std::uint64_t sample, Random& random,
                                         std::span<std::uint8_t> out) {
  if (const std::optional<Pixels> kept = cache_->find(sample)) {
    if (const std::optional<Crop> crop = plan({kept->width, kept->height}, random, out)) {
      resizer_.resize(Patch::whole(*kept), crop->resizing, crop->to, crop->mirror);
    }
    return;
  }
  const std::span<const std::uint8_t> stored = read(sample);
  const Size image = image_.open(stored);
  const Size kept = cache_->kept_size(image);
  const std::optional<Crop> crop = plan(kept, random, out);
  if (!crop) return;

  std::optional<Patch> patch;
  if (cache_->has_room(kept)) {
    try {
      patch = downsize(image, kept, {0, 0, kept.width, kept.height});
      cache_->insert(sample, patch->pixels);
    } catch (const DamagedData&) {
      // The crop may miss the damage, as it would with a full cache.
      image_.open(stored);
    }
  }
  if (!patch) patch = downsize(image, kept, resize_footprint(crop->resizing, kept));
  resizer_.resize(*patch, crop->resizing, crop->to, crop->mirror);
}

Patch SampleDecoder::downsize(Size image, Size kept, Rect part) {
  const Size size{part.width, part.height};
  const std::size_t bytes = ImageShape{shape_.channels, size.height, size.width}.size();
  if (downsized_.size() < bytes) downsized_.resize(bytes);
  image_.render({{0, 0, 1.0 * image.width, 1.0 * image.height}, kept, part},
                MutablePixels::packed(downsized_.data(), size, shape_.channels), false);
  return {Pixels::packed(downsized_.data(), size, shape_.channels), part.x, part.y, kept};
}

}  // namespace paceline
