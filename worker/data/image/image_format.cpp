#include "worker/data/image/image_format.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {

void check_image_size(std::uint64_t width, std::uint64_t height) {
  if (width == 0 || height == 0)
    fail<DamagedData>("an image of {}x{} has no pixels", width, height);
  if (width > kMaxImageSide || height > kMaxImageSide || width * height > kMaxImagePixels) {
    fail<DamagedData>("an image of {}x{} is beyond the limit of {} million pixels and {} a side",
                      width, height, kMaxImagePixels / 1'000'000, kMaxImageSide);
  }
}

std::string_view image_format(std::span<const std::uint8_t> start) {
  using namespace std::string_view_literals;
  const std::string_view text(reinterpret_cast<const char*>(start.data()),
                              std::min<std::size_t>(start.size(), 12));
  if (text.starts_with("\xFF\xD8")) return "JPEG";
  if (text.starts_with("\x89PNG")) return "PNG";
  if (text.starts_with("GIF8")) return "GIF";
  if (text.starts_with("BM")) return "BMP";
  if (text.starts_with("II*\0"sv) || text.starts_with("MM\0*"sv)) return "TIFF";
  if (text.starts_with("RIFF") && text.find("WEBP") == 8) return "WebP";
  if (text.find("ftyphei") == 4 || text.find("ftypavif") == 4) return "HEIF";
  if (text.starts_with("P5\n") || text.starts_with("P6\n")) return "PNM";
  return {};
}

bool has_image_extension(const std::filesystem::path& path) {
  constexpr std::array kExtensions = {".jpg", ".jpeg", ".png",  ".jpe",  ".jfif", ".gif", ".bmp",
                                      ".tif", ".tiff", ".webp", ".heic", ".avif", ".ppm", ".pgm"};
  return std::ranges::find(kExtensions, lower_case(path.extension())) != kExtensions.end();
}

}  // namespace paceline
