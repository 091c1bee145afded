// The input as a JPEG file, after six bytes that choose a part of it. Our Huffman decoder must give
// what libjpeg's gives, and a part must equal that part of the whole image.

#include <algorithm>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/jpeg_decoder.h"

namespace paceline {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr std::size_t kChoiceBytes = 6;
// Larger images only take longer.
constexpr int kMostPixels = 1 << 16;

// None if the file is refused.
Bytes decode(JpegDecoder& decoder, std::span<const std::uint8_t> input, bool whole) {
  const int shrink = 1 << (input[0] % 4);
  const int channels = input[1] % 4 == 1 ? 1 : 3;
  try {
    const Size stored = decoder.open(input.subspan(kChoiceBytes));
    if (stored.width * stored.height > kMostPixels) return {};
    const Size size = shrunk(stored, shrink);
    Rect part{input[2] % size.width, input[3] % size.height};
    part.width = size.width - part.x - input[4] % (size.width - part.x);
    part.height = size.height - part.y - input[5] % (size.height - part.y);
    const Pixels pixels =
        whole ? decoder.decode({0, 0, size.width, size.height}, shrink, channels).part(part)
              : decoder.decode(part, shrink, channels);
    Bytes bytes(static_cast<std::size_t>(part.width) * part.height * channels);
    copy_pixels(pixels, MutablePixels::packed(bytes.data(), {part.width, part.height}, channels),
                false);
    return bytes;
  } catch (const DamagedData&) {
    return {};
  }
}

}  // namespace
}  // namespace paceline

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  if (size <= kChoiceBytes) return 0;
  // New ones, so that their buffers are no larger than this input needs.
  JpegDecoder fast;
  JpegDecoder library(JpegDecoder::Huffman::kLibrary);
  const Bytes part = decode(fast, {data, size}, false);
  invariant(part == decode(library, {data, size}, false), "the two Huffman decoders differ");
  const Bytes of_whole = decode(fast, {data, size}, true);
  invariant(of_whole.empty() || of_whole == part, "a part differs from that of the whole image");
  return 0;
}
