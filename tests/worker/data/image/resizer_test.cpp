#include "worker/data/image/resizer.h"

#include <hwy/targets.h>

#include "tests/support/catch.h"
#include "tests/worker/data/pictures.h"

namespace paceline::test {
namespace {

struct Case {
  explicit Case(Random& random)
      : shape{random.below(2) == 0 ? 1 : 3, between(random, 1, 60), between(random, 1, 60)},
        pixels(noise(shape.size(), random)),
        output{between(random, 1, 30), between(random, 1, 30)} {
    box.width = random.uniform(0.1, shape.width);
    box.height = random.uniform(0.1, shape.height);
    box.x = random.uniform(0, shape.width - box.width);
    box.y = random.uniform(0, shape.height - box.height);
  }

  Bytes resized(Resizer& resizer, bool mirror) const {
    Bytes out(ImageShape{shape.channels, output.height, output.width}.size());
    resizer.resize(
        Patch::whole(Pixels::packed(pixels.data(), {shape.width, shape.height}, shape.channels)),
        {box, output}, MutablePixels::packed(out.data(), output, shape.channels), mirror);
    return out;
  }

  ImageShape shape;
  Bytes pixels;
  Size output;
  Box box;
};

TEST_CASE("resizing agrees with the definition of its filter") {
  Random random(1);
  Resizer resizer;
  double mean = 0;
  for (int round = 0; round < 300; ++round) {
    const Case c(random);
    const Difference found =
        difference(c.resized(resizer, false), reference_resize(c.shape, c.pixels, c.box, c.output));
    CAPTURE(round);
    REQUIRE(found.most <= 1);
    mean += found.mean / 300;
  }
  CHECK(mean < 0.01);
}

TEST_CASE("a mirrored resize is the mirror image of the plain one") {
  Random random(2);
  Resizer resizer;
  for (int round = 0; round < 100; ++round) {
    const Case c(random);
    const Bytes plain = c.resized(resizer, false);
    Bytes flipped(plain.size());
    copy_pixels(Pixels::packed(plain.data(), c.output, c.shape.channels),
                MutablePixels::packed(flipped.data(), c.output, c.shape.channels), true);
    REQUIRE(c.resized(resizer, true) == flipped);
  }
}

TEST_CASE("resizing gives equal bytes on every instruction set") {
  Random random(3);
  Resizer resizer;
  const auto targets = hwy::SupportedAndGeneratedTargets();
  for (int round = 0; round < 50; ++round) {
    const Case c(random);
    const Bytes expected = c.resized(resizer, false);
    for (const auto target : targets) {
      hwy::SetSupportedTargetsForTest(target);
      const Bytes found = c.resized(resizer, false);
      hwy::SetSupportedTargetsForTest(0);
      REQUIRE(found == expected);
    }
  }
}

TEST_CASE("reducing fine stripes gives grey and not a false pattern") {
  Bytes stripes(90);
  for (std::size_t x = 0; x < stripes.size(); x += 2) stripes[x] = 255;
  Bytes out(10);
  Resizer().resize(Patch::whole(Pixels::packed(stripes.data(), {90, 1}, 1)),
                   {{0, 0, 90, 1}, {10, 1}}, MutablePixels::packed(out.data(), {10, 1}, 1), false);
  CHECK(difference(out, Bytes(10, 128)).most <= 8);
}

TEST_CASE("a part of a resized image equals that part of the whole") {
  Random random(9);
  Resizer resizer;
  for (int round = 0; round < 500; ++round) {
    const Size image{between(random, 1, 70), between(random, 1, 70)};
    const Size output{between(random, 1, 50), between(random, 1, 50)};
    const Bytes pixels = noise(ImageShape{3, image.height, image.width}.size(), random);
    const Pixels from = Pixels::packed(pixels.data(), image, 3);
    const Box box{0, 0, 1.0 * image.width, 1.0 * image.height};
    Bytes whole(ImageShape{3, output.height, output.width}.size());
    resizer.resize(Patch::whole(from), {box, output},
                   MutablePixels::packed(whole.data(), output, 3), false);

    Rect part{between(random, 0, output.width - 1), between(random, 0, output.height - 1)};
    part.width = between(random, 1, output.width - part.x);
    part.height = between(random, 1, output.height - part.y);
    const Rect used = resize_footprint({box, output, part}, image);
    Bytes some(ImageShape{3, part.height, part.width}.size());
    resizer.resize({from.part(used), used.x, used.y, image}, {box, output, part},
                   MutablePixels::packed(some.data(), {part.width, part.height}, 3), false);
    REQUIRE(some == to_bytes(Pixels::packed(whole.data(), output, 3).part(part)));
  }
}

}  // namespace
}  // namespace paceline::test
