#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "worker/data/image/geometry.h"
#include "worker/data/image/orientation.h"
#include "worker/data/image/pixels.h"

namespace paceline {

// The size of an image that is decoded at 1 / `shrink`.
constexpr Size shrunk(Size size, int shrink) {
  return {(size.width + shrink - 1) / shrink, (size.height + shrink - 1) / shrink};
}

// Decodes parts of JPEG files with libjpeg-turbo, for one thread at a time. A bad file throws
// DamagedData, which says what is wrong with it, after which the decoder can open the next.
class JpegDecoder {
 public:
  // Both give the same pixels and the same errors.
  enum class Huffman : std::uint8_t { kFastest, kLibrary };

  // False in a build without libjpeg's jpegint.h, where kFastest is kLibrary.
  static bool has_fast_huffman();

  explicit JpegDecoder(Huffman huffman = Huffman::kFastest);
  ~JpegDecoder();

  // Reads the header. `file` must last until decode() returns.
  Size open(std::span<const std::uint8_t> file);

  // Of the open image. Sizes, parts and pixels here are all as stored.
  Orientation orientation() const;

  // Decodes `part` of the open image as it is at 1 / `shrink` (1, 2, 4 or 8) of its size, to grey
  // (1 channel) or RGB (3). Call it once for each open(); the pixels last until the next. A file
  // that is cut short is always refused; other damage below the part may go unnoticed.
  Pixels decode(Rect part, int shrink, int channels);

 private:
  // Nothing if the library has to try.
  std::optional<Pixels> attempt(Rect part, int shrink, int channels, Huffman huffman);

  struct State;
  Huffman huffman_;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
