#include "worker/data/image/image_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "common/base/error.h"
#include "common/base/text.h"

namespace paceline {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kImageMagick = "convert IN OUT.png";

// The start of a file.
struct ImageStart {
  std::string_view text;

  bool has(std::size_t at, std::initializer_list<std::string_view> choices) const {
    return at <= text.size() && std::ranges::any_of(choices, [&](std::string_view choice) {
             return text.substr(at).starts_with(choice);
           });
  }
  bool has_one_of(std::size_t at, std::string_view characters) const {
    return at < text.size() && characters.find(text[at]) != std::string_view::npos;
  }
  bool mentions(std::string_view word) const { return text.find(word) != std::string_view::npos; }
};

// Text may start with "BM" too, so this also wants the length of one of the format's headers.
bool starts_bmp(ImageStart s) {
  return s.has(0, {"BM"}) && s.has_one_of(14, "\x0C\x28\x34\x38\x40\x6C\x7C") &&
         s.has(15, {"\0\0\0"sv});
}

bool starts_netpbm(ImageStart s, std::string_view kinds, std::string_view first_of_header) {
  constexpr std::string_view kSpace = " \t\r\n";
  return s.has(0, {"P"}) && s.has_one_of(1, kinds) && s.has_one_of(2, kSpace) &&
         s.has_one_of(s.text.find_first_not_of(kSpace, 2), first_of_header);
}

bool starts_camera_raw(ImageStart s) {
  return (s.has(0, {"II*\0"sv}) && s.has(8, {"CR\x02"})) || s.has(4, {"ftypcrx "}) ||
         s.has(0, {"FUJIFILMCCD-RAW", "IIRO\x08\0"sv, "IIU\0\x18\0\0\0\x88"sv});
}

struct KnownImageFormat {
  std::string_view name;
  std::string_view endings;    // each followed by a space
  bool (*starts)(ImageStart);  // null if it has no signature
  std::string_view converter;  // empty if it is decoded
};

// The first that fits a file is its format.
constexpr auto kImageFormats = std::to_array<KnownImageFormat>({
    {"JPEG", ".jpg .jpeg .jpe .jfif .jif .jfi .pjpeg .pjp .mpo ",
     [](ImageStart s) { return s.has(0, {"\xFF\xD8"}); }, ""},
    {"PNG", ".png .apng ", [](ImageStart s) { return s.has(0, {"\x89PNG"}); }, ""},
    {"WebP", ".webp ", [](ImageStart s) { return s.has(0, {"RIFF"}) && s.has(8, {"WEBP"}); }, ""},
    {"GIF", ".gif ",
     [](ImageStart s) {
       return s.has(0, {"GIF87a", "GIF89a"});
     },
     ""},
    {"BMP", ".bmp .dib ", starts_bmp, ""},
    {"PNM", ".ppm .pgm .pbm .pnm ",
     [](ImageStart s) { return starts_netpbm(s, "123456", "#0123456789"); }, ""},
    {"camera raw", ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2 .pef .srw ", starts_camera_raw,
     "darktable-cli IN OUT.jpg"},
    // DICOM's preamble may be a TIFF header.
    {"DICOM", ".dcm .dicom ", [](ImageStart s) { return s.has(128, {"DICM\x02\0"sv}); },
     "dcmj2pnm --write-png --min-max-window IN OUT.png"},
    {"TIFF", ".tif .tiff ",
     [](ImageStart s) {
       return s.has(0, {"II*\0"sv, "MM\0*"sv, "II+\0\x08"sv, "MM\0+\0"sv});
     },
     ""},
    {"AVIF", ".avif ",
     [](ImageStart s) {
       return s.has(4, {"ftypavif", "ftypavis"});
     },
     "avifdec IN OUT.png"},
    {"HEIF", ".heic .heif .hif ",
     [](ImageStart s) {
       return s.has(4, {"ftyphei", "ftyphev", "ftypmif1", "ftypmsf1"});
     },
     "heif-convert IN OUT.jpg"},
    {"JPEG XL", ".jxl ",
     [](ImageStart s) {
       return s.has(0, {"\xFF\x0A", "\0\0\0\x0CJXL "sv});
     },
     "djxl IN OUT.png"},
    {"JPEG 2000", ".jp2 .j2k .j2c .jpf .jpx ",
     [](ImageStart s) {
       return s.has(0, {"\xFF\x4F\xFF\x51", "\0\0\0\x0CjP  "sv});
     },
     "opj_decompress -i IN -o OUT.png"},
    {"JPEG XR", ".jxr .wdp ", [](ImageStart s) { return s.has(0, {"II\xBC\x01"}); },
     "JxrDecApp -i IN -o OUT.tif"},
    {"SVG", ".svg .svgz ",
     [](ImageStart s) {
       return s.has(0, {"<svg", "<!DOCTYPE svg"}) || (s.has(0, {"<?xml"}) && s.mentions("<svg"));
     },
     "rsvg-convert --background-color white --output OUT.png IN"},
    {"Photoshop", ".psd ", [](ImageStart s) { return s.has(0, {"8BPS\0"sv}); },
     "convert 'IN[0]' OUT.png"},
    {"ICO", ".ico ",
     [](ImageStart s) { return s.has(0, {"\0\0\1\0"sv}) && s.has_one_of(4, "\1\2\3\4\5\6\7\10"); },
     "convert 'IN[0]' OUT.png"},
    {"OpenEXR", ".exr ", [](ImageStart s) { return s.has(0, {"v/1\x01"}); }, kImageMagick},
    {"Radiance HDR", ".hdr ",
     [](ImageStart s) {
       return s.has(0, {"#?RADIANCE", "#?RGBE"});
     },
     kImageMagick},
    {"FITS", ".fits ", [](ImageStart s) { return s.has(0, {"SIMPLE  ="}); }, kImageMagick},
    {"PAM", ".pam ", [](ImageStart s) { return starts_netpbm(s, "7", "#W"); }, kImageMagick},
    {"PFM", ".pfm ", [](ImageStart s) { return starts_netpbm(s, "Ff", "123456789"); },
     kImageMagick},
    {"DDS", ".dds ", [](ImageStart s) { return s.has(0, {"DDS |\0"sv}); }, kImageMagick},
    {"QOI", ".qoi ", [](ImageStart s) { return s.has(0, {"qoif\0"sv}); }, "ffmpeg -i IN OUT.png"},
    {"TGA", ".tga ", nullptr, kImageMagick},
    {"PCX", ".pcx ", nullptr, kImageMagick},
});

}  // namespace

void check_image_size(std::uint64_t width, std::uint64_t height, std::uint64_t most_pixels) {
  if (width == 0 || height == 0)
    fail<DamagedData>("an image of {}x{} has no pixels", width, height);
  if (width > kMaxImageSide || height > kMaxImageSide || width * height > most_pixels) {
    fail<UnsupportedImage>(
        "an image of {}x{} is beyond the limit of {} million pixels and {} a side; shrink it with "
        "`vips thumbnail IN OUT.jpg 4096`",
        width, height, most_pixels / 1'000'000, kMaxImageSide);
  }
}

std::string_view image_format(std::span<const std::uint8_t> start) {
  const ImageStart text{
      {reinterpret_cast<const char*>(start.data()), std::min(start.size(), kImageStartBytes)}};
  for (const KnownImageFormat& format : kImageFormats) {
    if (format.starts != nullptr && format.starts(text)) return format.name;
  }
  return {};
}

std::string_view image_format_by_name(const std::filesystem::path& path) {
  const std::string ending = lower_case(path.extension()) + ' ';
  if (!ending.starts_with('.')) return {};
  for (const KnownImageFormat& format : kImageFormats) {
    if (format.endings.find(ending) != std::string_view::npos) return format.name;
  }
  return {};
}

std::string why_not_decoded(std::string_view format) {
  const auto* known = std::ranges::find(kImageFormats, format, &KnownImageFormat::name);
  invariant(known != kImageFormats.end(), "an image format is not known");
  if (known->converter.empty()) return {};
  return fmt::format("{} images are not decoded; convert it with `{}`", format, known->converter);
}

void refuse_image_variant(std::string_view variant) {
  fail<UnsupportedImage>("it is {}, which is not decoded; convert it with `{}`", variant,
                         "convert 'IN[0]' -depth 8 OUT.png");
}

}  // namespace paceline
