#include "worker/data/image/image_metadata.h"

#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>

namespace paceline {
namespace {

constexpr std::string_view kExifPrefix("Exif\0\0", 6);

// Of as many bytes from `at` on as there are, up to `count`.
std::uint32_t number_at(std::string_view bytes, std::size_t at, int count, bool big_endian) {
  std::uint32_t value = 0;
  for (int i = 0; i < count && at + i < bytes.size(); ++i) {
    const std::uint32_t byte = static_cast<std::uint8_t>(bytes[at + i]);
    value |= byte << 8 * (big_endian ? count - 1 - i : i);
  }
  return value;
}

// Only the first directory counts. The next describes a thumbnail.
std::optional<int> orientation_in_exif(std::string_view exif) {
  constexpr std::uint32_t kOrientationTag = 0x0112;
  constexpr std::uint32_t kShort = 3;
  constexpr std::uint32_t kLong = 4;
  constexpr std::size_t kEntryBytes = 12;  // a tag, a type, a count and a value

  while (exif.starts_with(kExifPrefix)) exif.remove_prefix(kExifPrefix.size());
  if (!exif.starts_with("II") && !exif.starts_with("MM")) return std::nullopt;
  const auto number = [&](std::size_t at, int count) {
    return number_at(exif, at, count, exif[0] == 'M');
  };
  const std::size_t directory = number(4, 4);
  const std::size_t end = std::min(directory + 2 + kEntryBytes * number(directory, 2), exif.size());
  for (std::size_t entry = directory + 2; entry + kEntryBytes <= end; entry += kEntryBytes) {
    const std::uint32_t type = number(entry + 2, 2);
    if (number(entry, 2) == kOrientationTag && (type == kShort || type == kLong)) {
      return static_cast<int>(number(entry + 8, type == kShort ? 2 : 4));
    }
  }
  return std::nullopt;
}

// It is an attribute or an element.
std::optional<int> orientation_in_xmp(std::string_view xmp) {
  for (const std::string_view before : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const std::size_t at = xmp.find(before);
    if (at != std::string_view::npos && at + before.size() < xmp.size()) {
      return xmp[at + before.size()] - '0';
    }
  }
  return std::nullopt;
}

// Empty if `text` has no `separator`.
std::string_view after_first(char separator, std::string_view text) {
  const std::size_t at = text.find(separator);
  return at == std::string_view::npos ? "" : text.substr(at + 1);
}

// A tEXt, zTXt or iTXt chunk.
struct PngText {
  std::string_view type;
  std::string_view after_keyword;

  // Its first megabyte, which is all that Pillow would unpack.
  std::string text() const {
    if (type == "tEXt" || after_keyword.size() < 2) return std::string(after_keyword);
    std::string_view stored = after_keyword.substr(1);
    if (type == "iTXt") {
      // After the method of compression come a language and a translated keyword.
      stored = after_first('\0', after_first('\0', stored.substr(1)));
      if (after_keyword[0] == 0) return std::string(stored);
    }
    uLongf size = 1 << 20;
    std::string unpacked(size, '\0');
    ::uncompress(reinterpret_cast<Bytef*>(unpacked.data()), &size,
                 reinterpret_cast<const Bytef*>(stored.data()), stored.size());
    unpacked.resize(size);
    return unpacked;
  }
};

// ImageMagick's form: an empty line, a name, a length, and then lines of hexadecimal digits.
std::string from_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text = after_first('\n', text);
  std::string digits(text);
  std::erase(digits, '\n');
  std::string bytes;
  for (std::size_t at = 0; at + 2 <= digits.size(); at += 2) {
    std::uint8_t byte = 0;
    std::from_chars(&digits[at], &digits[at + 2], byte, 16);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace

Orientation ImageMetadata::orientation() const {
  const std::optional<int> number = orientation_in_exif(exif);
  return Orientation::from_exif(number ? *number : orientation_in_xmp(xmp).value_or(1));
}

Orientation png_orientation(std::span<const std::uint8_t> file) {
  constexpr std::size_t kSignatureBytes = 8;
  constexpr std::size_t kFramingBytes = 12;  // a length, a type and a checksum
  const std::string_view png = as_chars(file);
  std::string_view exif;
  PngText profile;
  PngText xmp;
  for (std::size_t at = kSignatureBytes; at + kFramingBytes <= png.size();) {
    const std::string_view type = png.substr(at + 4, 4);
    const std::string_view data = png.substr(at + 8, number_at(png, at, 4, true));
    at += kFramingBytes + data.size();
    if (type == "IEND") break;
    if (type == "eXIf") exif = data;
    if (type != "tEXt" && type != "zTXt" && type != "iTXt") continue;
    const std::string_view keyword = data.substr(0, data.find('\0'));
    const PngText text{type, after_first('\0', data)};
    if (keyword == "exif" && type == "tEXt") exif = text.after_keyword;
    if (keyword == "Raw profile type exif") profile = text;
    if (keyword == "XML:com.adobe.xmp") xmp = text;
  }
  return ImageMetadata{exif.empty() ? from_raw_profile(profile.text()) : std::string(exif),
                       xmp.text()}
      .orientation();
}

}  // namespace paceline
