#include "worker/data/loader/sample_decoder.h"

#include <vector>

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

TEST_CASE("a turned JPEG gives the upright one's crops on every path") {
  const TempDir dir;
  Random random(5);
  const ImageShape shape{3, 139, 203};
  const Bytes pixels = picture(shape, random);
  const int channels = GENERATE(1, 3);
  const auto on_every_path = [&](const Bytes& file) {
    const auto data = store(dir, 0, file);
    const Augmentation resized{.random_resized_crop = true, .mirror = true};
    const Augmentation padded{.pad = 30, .random_crop = true, .mirror = true};
    CacheMemory memory(1 << 20);
    CacheMemory no_room(1);
    ImageCache cache(memory, 1, channels, 60);
    ImageCache full_cache(no_room, 1, channels, 60);
    std::vector<Bytes> crops = {decode_first(*data, {channels, 139, 203}, {}),
                                decode_first(*data, {channels, 20, 24}, {.resize = 30})};
    for (int seed = 0; seed < 6; ++seed) {
      const ImageShape crop{channels, 24, 32};
      crops.push_back(decode_first(*data, crop, resized, seed));
      crops.push_back(decode_first(*data, {channels, 100, 150}, padded, seed));
      for (ImageCache* through : {&cache, &full_cache}) {
        SampleDecoder(*data, crop, resized, through)
            .decode(0, Random(seed), crops.emplace_back(crop.size()));
      }
      CHECK(crops.back() == crops[crops.size() - 2]);
    }
    return crops;
  };
  const JpegOptions fine{.quality = 100, .subsample = false};
  const std::vector<Bytes> expected = on_every_path(encode_jpeg(shape, pixels, fine));
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const std::vector<Bytes> crops = on_every_path(turned_jpeg(shape, pixels, orientation, fine));
    for (std::size_t i = 0; i < crops.size(); ++i) {
      CAPTURE(orientation, i);
      CHECK(difference(crops[i], expected[i]).mean < 1);
    }
  }
}

}  // namespace
}  // namespace paceline::test
