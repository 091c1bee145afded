#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "worker/data/image/orientation.h"

namespace paceline {

// The parts of an image file that may say how it is turned. Either may be empty or malformed.
struct ImageMetadata {
  std::string_view exif;  // a TIFF structure, perhaps after "Exif\0\0"
  std::string_view xmp;

  // By EXIF, or else by XMP, as Pillow's exif_transpose has it. Upright if neither says.
  Orientation orientation() const;
};

// By a PNG file's eXIf chunk or its text chunks, wherever in the file they are.
Orientation png_orientation(std::span<const std::uint8_t> file);

inline std::string_view as_chars(std::span<const std::uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace paceline
