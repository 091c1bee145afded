#include "worker/data/image/jpeg_decoder.h"

#include <algorithm>
#include <array>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "tests/worker/data/pictures.h"

namespace paceline::test {
namespace {

constexpr ImageShape kShape{3, 48, 64};

Bytes decode_whole(JpegDecoder& decoder, const Bytes& file, int channels = 3) {
  const Size size = decoder.open(file);
  return to_bytes(decoder.decode({0, 0, size.width, size.height}, 1, channels));
}

Bytes some_jpeg(const JpegOptions& options = {}) {
  Random random(1);
  return encode_jpeg(kShape, picture(kShape, random), options);
}

Bytes::iterator find_marker(Bytes& file, std::uint8_t marker) {
  const Bytes pattern = {0xFF, marker};
  return std::search(file.begin(), file.end(), pattern.begin(), pattern.end());
}

TEST_CASE("grey and colour and CMYK files decode to what was encoded") {
  const int stored = GENERATE(1, 3, 4, -4);  // negative: YCCK
  const bool progressive = GENERATE(false, true);
  const int channels = GENERATE(1, 3);
  CAPTURE(stored, progressive, channels);
  Random random(2);
  const ImageShape shape{std::abs(stored), 45, 61};
  const Bytes pixels = picture(shape, random);
  const Bytes file = encode_jpeg(shape, pixels, {.progressive = progressive, .ycck = stored < 0});

  Bytes expected;
  for (std::size_t at = 0; at < pixels.size(); at += shape.channels) {
    const double black = shape.channels == 4 ? pixels[at + 3] / 255.0 : 1;
    const auto value = [&](int c) { return black * pixels[at + c % shape.channels]; };
    const double grey = 0.299 * value(0) + 0.587 * value(1) + 0.114 * value(2);
    for (int c = 0; c < channels; ++c) {
      expected.push_back(static_cast<std::uint8_t>(std::lround(channels == 1 ? grey : value(c))));
    }
  }
  JpegDecoder decoder;
  CHECK(difference(decode_whole(decoder, file, channels), expected).mean < 2);
}

TEST_CASE("a decoded part equals that part of the whole image") {
  Random random(3);
  JpegDecoder decoder;
  for (int round = 0; round < 400; ++round) {
    const ImageShape shape{random.below(4) == 0 ? 1 : 3, between(random, 1, 90),
                           between(random, 1, 90)};
    const Bytes file =
        encode_jpeg(shape, noise(shape.size(), random),
                    {.progressive = random.below(3) == 0, .subsample = random.below(3) != 0});
    const int shrink = 1 << random.below(4);
    const Size size = shrunk(decoder.open(file), shrink);
    Rect part{between(random, 0, size.width - 1), between(random, 0, size.height - 1)};
    part.width = between(random, 1, size.width - part.x);
    part.height = between(random, 1, size.height - part.y);
    const Bytes expected =
        to_bytes(decoder.decode({0, 0, size.width, size.height}, shrink, 3).part(part));
    decoder.open(file);
    CAPTURE(round, shrink, shape.width, shape.height, part.x, part.y, part.width, part.height);
    REQUIRE(difference(to_bytes(decoder.decode(part, shrink, 3)), expected).most == 0);
  }
}

TEST_CASE("a part equals that of the whole image under rare samplings of colour too") {
  const std::string sampling = GENERATE("1x2", "4x2", "2x4", "mixed");
  const Bytes seed = read_bytes(PACELINE_JPEG_SEEDS "/sampled_" + sampling);
  const auto file = std::span(seed).subspan(6);  // after the fuzzer's choices
  JpegDecoder decoder;
  for (const int shrink : {1, 2, 4, 8}) {
    const Size size = shrunk(decoder.open(file), shrink);
    for (int x = 0; x < size.width; ++x) {
      const Rect part{x, x % size.height, std::min(size.width - x, 9), 1};
      decoder.open(file);
      const Bytes expected =
          to_bytes(decoder.decode({0, 0, size.width, size.height}, shrink, 3).part(part));
      decoder.open(file);
      CAPTURE(sampling, shrink, x);
      REQUIRE(difference(to_bytes(decoder.decode(part, shrink, 3)), expected).most == 0);
    }
  }
}

TEST_CASE("our Huffman decoder gives the library's pixels and errors for sound and corrupt files") {
#if !__has_include(<jpegint.h>)
  SKIP_TEST("without jpegint.h only the library's decoder is used");
#endif
  Random random(5);
  JpegDecoder fast;
  JpegDecoder library(JpegDecoder::Huffman::kLibrary);
  int refused = 0;
  for (int round = 0; round < 6000; ++round) {
    const ImageShape shape{std::array{1, 3, 3, 4}[round % 4], between(random, 1, 70),
                           between(random, 1, 70)};
    Bytes file = encode_jpeg(
        shape, random.below(2) == 0 ? noise(shape.size(), random) : picture(shape, random),
        {.quality = std::min(between(random, 1, 130), 100),
         .subsample = random.below(2) == 0,
         .ycck = shape.channels == 4 && random.below(2) == 0,
         .own_tables = random.below(2) == 0,
         .restart_interval = std::max(between(random, -8, 5), 0),
         .narrow = random.below(3) == 0});
    const bool is_sound = round % 3 == 0;
    if (!is_sound) corrupt(file, random);
    const auto outcome = [&, seed = random.bits()](JpegDecoder& decoder) -> Bytes {
      Random draws(seed);
      try {
        const int shrink = 1 << draws.below(4);
        const Size whole = shrunk(decoder.open(file), shrink);
        const Size size{std::min(whole.width, 70), std::min(whole.height, 70)};
        Rect part{between(draws, 0, size.width - 1), between(draws, 0, size.height - 1)};
        part.width = between(draws, 1, size.width - part.x);
        part.height = between(draws, 1, size.height - part.y);
        return to_bytes(decoder.decode(part, shrink, draws.below(4) == 0 ? 1 : 3));
      } catch (const Error&) {
        return {};
      }
    };
    CAPTURE(round);
    const Bytes expected = outcome(library);
    REQUIRE((outcome(fast) == expected && !(is_sound && expected.empty())));
    refused += expected.empty() ? 1 : 0;
  }
  CHECK((refused > 1000 && refused < 3800));
}

TEST_CASE("oddities that lose no pixel are accepted") {
  JpegDecoder decoder;
  Bytes file = some_jpeg();
  const Bytes expected = decode_whole(decoder, file);
  SECTION("no end marker") { file.resize(file.size() - 2); }
  SECTION("bytes after the end") { file.resize(file.size() + 100, 7); }
  SECTION("bytes between segments") { file.insert(find_marker(file, 0xDB), 3, 0); }
  SECTION("no JFIF segment") { file.erase(file.begin() + 2, find_marker(file, 0xDB)); }
  CHECK(decode_whole(decoder, file) == expected);
}

TEST_CASE("a JPEG that is cut short is refused") {
  const Bytes file = some_jpeg({.progressive = GENERATE(false, true)});
  JpegDecoder decoder;
  for (std::size_t size = 2; size + 8 < file.size(); size += 37) {
    REQUIRE_THROWS_WITH(decode_whole(decoder, Bytes(file.data(), file.data() + size)),
                        Says("the JPEG cannot be decoded"));
  }
}

TEST_CASE("a JPEG without its tables does not borrow those of the image before") {
  JpegDecoder decoder;
  Bytes file = some_jpeg();
  decode_whole(decoder, file);
  file.erase(find_marker(file, 0xDB), find_marker(file, 0xC0));
  CHECK_THROWS_WITH(decode_whole(decoder, file), Says("Quantization table"));
}

TEST_CASE("a JPEG that is cut short is refused whichever part is wanted") {
  Bytes file = some_jpeg();
  file.resize(file.size() * 3 / 4);
  JpegDecoder decoder;
  decoder.open(file);
  CHECK_THROWS_WITH(decoder.decode({0, 0, 8, 8}, 1, 3), Says("the JPEG cannot be decoded"));
}

TEST_CASE("an image beyond the pixel limit is refused from its header") {
  Bytes file = some_jpeg();
  std::fill_n(find_marker(file, 0xC0) + 5, 4, 0x75);
  CHECK_THROWS_WITH(JpegDecoder().open(file), Says("30069x30069 is beyond the limit"));
}

TEST_CASE("a corrupt JPEG gives pixels or an error and leaves the decoder usable") {
  Random random(4);
  JpegDecoder decoder;
  const Bytes good = some_jpeg({.progressive = GENERATE(false, true)});
  const Bytes expected = decode_whole(decoder, good);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    Bytes file = good;
    corrupt(file, random);
    try {
      const Size size = decoder.open(file);
      decoder.decode({0, 0, std::min(size.width, 64), std::min(size.height, 48)}, 1, 3);
    } catch (const Error&) {
      ++refused;
      REQUIRE(decode_whole(decoder, good) == expected);
    }
  }
  CHECK(refused > 100);
}

}  // namespace
}  // namespace paceline::test
