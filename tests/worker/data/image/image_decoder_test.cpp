#include "worker/data/image/image_decoder.h"

#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "tests/support/catch.h"
#include "tests/worker/data/pictures.h"

// tests/python/test_images.py compares the pixels of each format with Pillow's.

namespace paceline::test {
namespace {

Bytes upright_pixels(ImageDecoder& decoder, const Bytes& file) {
  const Size size = decoder.open(file);
  Bytes rgb(ImageShape{3, size.height, size.width}.size());
  decoder.render({{0, 0, 1.0 * size.width, 1.0 * size.height}, size},
                 MutablePixels::packed(rgb.data(), size, 3), false);
  return rgb;
}

std::optional<Bytes> pixels_unless_refused(ImageDecoder& decoder, const Bytes& file) {
  try {
    return upright_pixels(decoder, file);
  } catch (const DamagedData&) {
    return std::nullopt;
  }
}

std::vector<std::filesystem::path> files_of_every_format() {
  const std::filesystem::directory_iterator seeds(PACELINE_IMAGE_SEEDS);
  std::vector<std::filesystem::path> paths(begin(seeds), end(seeds));
  std::ranges::sort(paths);
  REQUIRE(paths.size() > 30);
  return paths;
}

Bytes bytes_of(std::string_view text) { return {text.begin(), text.end()}; }

TEST_CASE("an image of any format that is cut short is refused unless it has lost no pixel") {
  ImageDecoder decoder;
  for (const std::filesystem::path& path : files_of_every_format()) {
    // Text may end in the middle of its last number, and a TIFF without tags that turn it.
    if (path.filename() == "pnm_l_text" || path.filename() == "turned_tiff_xmp") continue;
    const Bytes file = read_bytes(path);
    const Bytes whole = upright_pixels(decoder, file);
    for (std::size_t size = 0; size < file.size(); ++size) {
      CAPTURE(path, size, file.size());
      const Bytes cut(file.data(), file.data() + size);
      REQUIRE((pixels_unless_refused(decoder, cut).value_or(whole) == whole));
    }
  }
}

TEST_CASE("a corrupt image of any format gives the same on a new decoder and a used one") {
  constexpr std::uint64_t kMostPixels = 1 << 16;
  Random random(1);
  ImageDecoder used(kMostPixels);
  int refused = 0;
  for (const std::filesystem::path& path : files_of_every_format()) {
    const Bytes good = read_bytes(path);
    if (image_format(good) == "JPEG") continue;
    for (int round = 0; round < 60; ++round) {
      Bytes file = good;
      corrupt(file, random);
      ImageDecoder fresh(kMostPixels);
      const std::optional<Bytes> pixels = pixels_unless_refused(fresh, file);
      CAPTURE(path, round);
      REQUIRE((pixels == pixels_unless_refused(used, file)));
      if (!pixels) ++refused;
    }
  }
  CHECK(refused > 600);
}

TEST_CASE("a corrupt PNG never gives other pixels") {
  Random random(4);
  const ImageShape shape{3, 20, 20};
  const Bytes pixels = picture(shape, random);
  const Bytes good = encode_png(shape, pixels);
  ImageDecoder decoder;
  for (int round = 0; round < 300; ++round) {
    Bytes file = good;
    corrupt(file, random);
    REQUIRE(pixels_unless_refused(decoder, file).value_or(pixels) == pixels);
  }
}

TEST_CASE("a JPEG whose download left zeros for the rest is refused") {
  Random random(2);
  const ImageShape shape{3, 64, 64};
  Bytes file = encode_jpeg(shape, picture(shape, random), {.own_tables = true});
  ImageDecoder decoder;
  const Bytes whole = upright_pixels(decoder, file);
  const std::size_t size = file.size();
  file.resize(8 * size);
  CHECK(upright_pixels(decoder, file) == whole);
  std::fill(&file[size * 3 / 4], &file[size], 0);
  CHECK_THROWS_WITH(upright_pixels(decoder, file), Says("the JPEG cannot be decoded"));
}

TEST_CASE("EXIF that is malformed or out of range leaves an image as it is stored") {
  Random random(3);
  const ImageShape shape{3, 9, 14};
  const Bytes plain = encode_jpeg(shape, picture(shape, random));
  ImageDecoder decoder;
  const Bytes expected = upright_pixels(decoder, plain);
  Bytes cut = exif_orientation(6);
  cut.resize(16);
  for (const Bytes& exif : {exif_orientation(0), exif_orientation(9), cut, Bytes{},
                            Bytes{'M', 'M', 0, 42, 255, 255, 255, 255}, noise(60, random)}) {
    CHECK(upright_pixels(decoder, with_exif(plain, exif)) == expected);
  }
}

TEST_CASE("a PNG beyond the pixel limit is refused from its header") {
  Bytes file = encode_png({1, 1, 1}, Bytes{0});
  file[18] = file[22] = 0x75;
  const auto sum = static_cast<std::uint32_t>(::crc32(0, &file[12], 17));
  for (int i = 0; i < 4; ++i) file[29 + i] = static_cast<std::uint8_t>(sum >> (24 - 8 * i));
  CHECK_THROWS_AS(ImageDecoder().open(file), UnsupportedImage);
  CHECK_THROWS_WITH(ImageDecoder().open(file), Says("29953x29953 is beyond the limit"));
}

TEST_CASE("what is no image is damage, and an image of another format is not") {
  CHECK_THROWS_WITH(ImageDecoder().open(Bytes{}), Says("empty"));
  CHECK_THROWS_WITH(ImageDecoder().open(bytes_of("<html><svg>")), Says("not start as an image"));
  CHECK_THROWS_AS(ImageDecoder().open(bytes_of("<?xml ?><svg>")), UnsupportedImage);
}

TEST_CASE("text that starts like an image is none") {
  for (const std::string_view text : {"BMW/001.jpg,3\nBMW/002.jpg,3\n", "P1 cat\n", "GIF8.png 1"}) {
    CHECK(image_format(bytes_of(text)).empty());
  }
}

TEST_CASE("a name's ending tells a format only as a whole") {
  CHECK(image_format_by_name("a/b.c.HEIC") == "HEIF");
  CHECK(image_format_by_name("b.tiff") == "TIFF");
  for (const char* name : {"b.ti", "b.", "jpg", "b.jpg.txt", "b.jpg "}) {
    CHECK_FALSE(has_image_extension(name));
  }
}

}  // namespace
}  // namespace paceline::test
