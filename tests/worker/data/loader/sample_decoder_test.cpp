#include "worker/data/loader/sample_decoder.h"

#include <zlib.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/pictures.h"

namespace paceline::test {
namespace {

Bytes decode_first(const Dataset& dataset, ImageShape shape, const Augmentation& augmentation,
                   std::uint64_t seed = 0) {
  Bytes out(shape.size(), 99);
  SampleDecoder(dataset, shape, augmentation).decode(0, Random(seed), out);
  return out;
}

TEST_CASE("raw pixels pass unchanged or take the channels asked for") {
  const TempDir dir;
  write_idx(dir / "grey-images", {1, 1, 2}, Bytes{10, 20}, Bytes{0});
  const auto grey = open_dataset(dir / "grey-images");
  CHECK(decode_first(*grey, {1, 1, 2}, {}) == Bytes{10, 20});
  CHECK(decode_first(*grey, {3, 1, 2}, {}) == Bytes{10, 10, 10, 20, 20, 20});
  write_idx(dir / "rgb-images", {3, 1, 2}, Bytes{255, 0, 0, 0, 255, 0}, Bytes{0});
  CHECK(decode_first(*open_dataset(dir / "rgb-images"), {1, 1, 2}, {}) == Bytes{76, 150});
}

TEST_CASE("a padded crop is the shifted and mirrored image on the fill value") {
  const TempDir dir;
  Random random(1);
  const ImageShape shape{3, 4, 5};
  const Bytes pixels = noise(shape.size(), random);
  write_idx(dir / "images", shape, pixels, Bytes{0});
  const auto dataset = open_dataset(dir / "images");
  const Augmentation augmentation{.pad = 4, .fill = 127, .random_crop = true, .mirror = true};
  for (int seed = 0; seed < 200; ++seed) {
    Random draws(seed);
    const CropPlan plan = plan_crop(augmentation, {5, 4}, {5, 4}, draws);
    Bytes expected(shape.size(), 127);
    for (int y = 0; y < plan.target.height; ++y) {
      for (int x = 0; x < plan.target.width; ++x) {
        const int column = plan.mirror ? 4 - plan.target.x - x : plan.target.x + x;
        const int to = (plan.target.y + y) * 5 + column;
        const int from = static_cast<int>((plan.source.y + y) * 5 + plan.source.x + x);
        for (int c = 0; c < 3; ++c) expected[3 * to + c] = pixels[3 * from + c];
      }
    }
    REQUIRE(decode_first(*dataset, shape, augmentation, seed) == expected);
  }
}

TEST_CASE("the fast path agrees with decoding the whole JPEG and resizing it exactly") {
  const TempDir dir;
  Random random(2);
  const ImageShape stored{3, 203, 301};
  const Bytes file = encode_jpeg(stored, picture(stored, random));
  write_recordio(dir / "a.rec", {{.image = file}});
  const auto dataset = open_dataset(dir / "a.rec");
  JpegDecoder decoder;
  const Size image = decoder.open(file);
  const Bytes whole = to_bytes(decoder.decode({0, 0, image.width, image.height}, 1, 3));

  // From a slight reduction to one that shrinks by 8 in the DCT.
  for (const int side : {96, 40, 18, 8}) {
    for (const Augmentation& augmentation :
         {Augmentation{.resize = side + 2}, Augmentation{.random_resized_crop = true}}) {
      Random draws(side);
      const Box box = plan_crop(augmentation, image, {side, side}, draws).source;
      CAPTURE(side, augmentation.resize);
      CHECK(difference(decode_first(*dataset, {3, side, side}, augmentation, side),
                       reference_resize(stored, whole, box, {side, side}))
                .mean < 1);
    }
  }
}

TEST_CASE("an image of one pixel fills the output") {
  const TempDir dir;
  write_recordio(dir / "a.rec", {{.image = encode_jpeg({1, 1, 1}, Bytes{200})}});
  const Augmentation augmentation{.random_resized_crop = GENERATE(false, true)};
  CHECK(decode_first(*open_dataset(dir / "a.rec"), {3, 6, 7}, augmentation) == Bytes(126, 200));
}

// The same image file in each of the three containers.
std::unique_ptr<Dataset> store(const TempDir& dir, int container, const Bytes& image) {
  if (container == 0) write_recordio(dir / "data", {{.image = image}});
  if (container == 1) write_tfrecord(dir / "data", {{.image = image}});
  if (container == 2) write_bytes(dir / "data/class/image.JPEG", image);
  return open_dataset(dir / "data");
}

TEST_CASE("a PNG of any kind gives its colours from every container") {
  const int container = GENERATE(0, 1, 2);
  const TempDir dir;
  Random random(3);
  for (int round = 0; round < 40; ++round) {
    const ImageShape shape{1 + round % 4, between(random, 1, 11), between(random, 1, 11)};
    const bool palette = round % 8 == 0;
    const PngOptions options{!palette && random.below(2) == 0, palette, random.below(2) == 0};
    const Bytes pixels = noise(shape.size(), random);
    Bytes expected;
    for (std::size_t at = 0; at < pixels.size(); at += shape.channels) {
      const std::uint8_t v = pixels[at];
      const Bytes rgb = palette              ? Bytes{v, static_cast<std::uint8_t>(255 - v), 7}
                        : shape.channels < 3 ? Bytes{v, v, v}
                                             : Bytes{v, pixels[at + 1], pixels[at + 2]};
      expected.insert(expected.end(), rgb.begin(), rgb.end());
    }
    CAPTURE(container, round);
    const auto data = store(dir, container, encode_png(shape, pixels, options));
    REQUIRE(decode_first(*data, {3, shape.height, shape.width}, {}) == expected);
  }
}

TEST_CASE("an image that is not decoded is reported by its true type") {
  const TempDir dir;
  const auto decode = [&](const Bytes& image) {
    decode_first(*store(dir, 2, image), {3, 2, 2}, {});
  };
  CHECK_THROWS_WITH(decode({'G', 'I', 'F', '8', '9', 'a'}), Says("is a GIF"));
  CHECK_THROWS_WITH(decode({'<', 'h', 't', 'm', 'l'}), Says("not a JPEG or a PNG"));
  CHECK_THROWS_WITH(decode({}), Says("empty"));
}

TEST_CASE("a PNG beyond the pixel limit is refused from its header") {
  Bytes file = encode_png({1, 1, 1}, Bytes{0});
  file[18] = file[22] = 0x75;
  const auto sum = static_cast<std::uint32_t>(::crc32(0, &file[12], 17));
  for (int i = 0; i < 4; ++i) file[29 + i] = static_cast<std::uint8_t>(sum >> (24 - 8 * i));
  CHECK_THROWS_WITH(ImageDecoder().open(file), Says("29953x29953 is beyond the limit"));
}

TEST_CASE("a corrupt PNG is damage and leaves the decoder usable") {
  Random random(4);
  const ImageShape shape{3, 20, 20};
  const Bytes pixels = picture(shape, random);
  const Bytes good = encode_png(shape, pixels);
  PngDecoder decoder;
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    Bytes file = good;
    corrupt(file, random);
    try {
      decoder.open(file);
      const Bytes decoded = to_bytes(decoder.decode());
      REQUIRE(decoded == pixels);
    } catch (const DamagedData&) {
      ++refused;
      decoder.open(good);
      REQUIRE(to_bytes(decoder.decode()) == pixels);
    }
  }
  CHECK(refused > 250);
}

TEST_CASE("EXIF orientation and malformed EXIF change nothing on any path") {
  const TempDir dir;
  Random random(5);
  const ImageShape stored{3, 70, 100};
  const Bytes plain = encode_jpeg(stored, picture(stored, random));
  const auto on_every_path = [&](const Bytes& file) {
    const auto data = store(dir, 0, file);
    CacheMemory memory(1 << 20);
    ImageCache cache(memory, 1, 3, 40);
    Bytes cached(ImageShape{3, 32, 32}.size());
    SampleDecoder(*data, {3, 32, 32}, {}, &cache).decode(0, Random(0), cached);
    return std::vector{cached, decode_first(*data, stored, {}),
                       decode_first(*data, {3, 8, 8}, {.resize = 8}),
                       decode_first(*data, {3, 32, 32}, {.random_resized_crop = true})};
  };
  const std::vector<Bytes> expected = on_every_path(plain);
  for (int orientation = 1; orientation <= 8; ++orientation) {
    Bytes exif = exif_orientation(orientation);
    CHECK(on_every_path(with_exif(plain, exif)) == expected);
    corrupt(exif, random);
    CHECK(on_every_path(with_exif(plain, exif)) == expected);
  }
}

}  // namespace
}  // namespace paceline::test
