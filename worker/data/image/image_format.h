#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string_view>

namespace paceline {

// The most pixels in a stored image, and on one of its sides.
inline constexpr std::uint64_t kMaxImagePixels = 100'000'000;
inline constexpr std::uint64_t kMaxImageSide = 65'500;

// Throws DamagedData for an image that is empty or beyond those limits.
void check_image_size(std::uint64_t width, std::uint64_t height);

// Such as "JPEG", "PNG" or "GIF", by the first 12 bytes; empty for what is no known image.
std::string_view image_format(std::span<const std::uint8_t> start);

// Whether the name ends as an image's does, in any case. It need not be of a format that is
// decoded.
bool has_image_extension(const std::filesystem::path& path);

}  // namespace paceline
