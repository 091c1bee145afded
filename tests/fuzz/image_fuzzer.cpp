// The input as an image file of any format. A decoder must give the same after another image as
// when it is new, and what the packer makes of the file must be upright and show the same.

#include <optional>
#include <vector>

#include "common/base/error.h"
#include "worker/data/augment/image_packer.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_decoder.h"

namespace paceline {
namespace {

// Larger images only take longer.
constexpr int kMostPixels = 1 << 14;

struct Decoded {
  Size size;
  std::vector<std::uint8_t> rgb;

  bool operator==(const Decoded&) const = default;
};

std::optional<Decoded> decode(ImageDecoder& decoder, std::span<const std::uint8_t> file) {
  try {
    Decoded image{decoder.open(file)};
    const auto [width, height] = image.size;
    invariant(width > 0 && height > 0, "an image has no pixels");
    if (width * height > kMostPixels) return std::nullopt;
    image.rgb.resize(ImageShape{3, height, width}.size());
    decoder.render({{0, 0, 1.0 * width, 1.0 * height}, image.size},
                   MutablePixels::packed(image.rgb.data(), image.size, 3), false);
    return image;
  } catch (const DamagedData&) {
    return std::nullopt;
  }
}

}  // namespace
}  // namespace paceline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  static ImageDecoder used(kMostPixels);
  ImageDecoder decoder(kMostPixels);
  const std::optional<Decoded> image = decode(decoder, {data, size});
  invariant(image == decode(used, {data, size}), "an image depends on the one before");
  if (!image) return 0;

  const bool lossy = decoder.traits().lossy;
  ImagePacker packer({});
  const std::optional<Decoded> packed = decode(decoder, packer.prepare({data, size}));
  invariant(packed && packed->size == image->size, "packing changes an image's size");
  invariant(decoder.traits().orientation.is_upright(), "a packed image would be turned again");
  invariant(lossy || packed == image, "packing changes a lossless image");
  return 0;
}
