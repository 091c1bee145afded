#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "worker/data/image/damaged_sample.h"

namespace paceline {

// An image that may well be sound, but is of a kind or a size that is not decoded. It is skipped
// and counted as damage is. The message says what the image is, and how to convert it.
class UnsupportedImage : public DamagedData {
 public:
  using DamagedData::DamagedData;
};

// The most pixels in a stored image, and on one of its sides.
inline constexpr std::uint64_t kMaxImagePixels = 100'000'000;
inline constexpr std::uint64_t kMaxImageSide = 65'500;

// Throws DamagedData for an image without pixels, and UnsupportedImage for one beyond those limits.
void check_image_size(std::uint64_t width, std::uint64_t height,
                      std::uint64_t most_pixels = kMaxImagePixels);

// The formats that are decoded, for messages.
inline constexpr std::string_view kDecodedFormats = "JPEG, PNG, WebP, BMP, TIFF, GIF and PNM";

// How much of a file's start tells its format.
inline constexpr std::size_t kImageStartBytes = 512;

// Such as "JPEG", "GIF" or "HEIF", decoded or not; empty for what is no known image.
std::string_view image_format(std::span<const std::uint8_t> start);

// The same by a name's ending, in any case. It also knows formats with no signature, such as TGA.
std::string_view image_format_by_name(const std::filesystem::path& path);

inline bool has_image_extension(const std::filesystem::path& path) {
  return !image_format_by_name(path).empty();
}

// For a format that those functions name: empty if it is decoded, or else a reason such as
// "HEIF images are not decoded; convert it with `heif-convert IN OUT.jpg`".
std::string why_not_decoded(std::string_view format);

// Throws UnsupportedImage for a variant of a format that is decoded, such as "a 12-bit JPEG".
[[noreturn]] void refuse_image_variant(std::string_view variant);

}  // namespace paceline
