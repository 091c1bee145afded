#include "worker/data/augment/augmentation.h"

#include <set>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "tests/worker/data/pictures.h"

namespace paceline::test {
namespace {

CropPlan plan_once(const Augmentation& augmentation, Size image, Size output) {
  Random random(1);
  return plan_crop(augmentation, image, output, random);
}

TEST_CASE("the default is a centre crop that only enlarges") {
  CHECK(plan_once({}, {40, 30}, {20, 20}) == CropPlan{{10, 5, 20, 20}, {0, 0, 20, 20}});
  CHECK(plan_once({}, {20, 10}, {20, 20}) == CropPlan{{5, 0, 10, 10}, {0, 0, 20, 20}});
}

TEST_CASE("a resize before the centre crop takes the part that torchvision takes") {
  // 500x375 becomes 341x256, of which columns 58 to 281 and rows 16 to 239 are kept.
  const Box box = plan_once({.resize = 256}, {500, 375}, {224, 224}).source;
  CHECK(box.x == Approx(58 * 500.0 / 341));
  CHECK(box.width == Approx(224 * 500.0 / 341));
  CHECK(box.y == Approx(16 * 375.0 / 256));
  CHECK(box.height == Approx(224 * 375.0 / 256));
}

TEST_CASE("a padded random crop takes every shift and mirrors half of the time") {
  Random random(2);
  std::set<std::pair<double, double>> shifts;
  int mirrored = 0;
  for (int i = 0; i < 2000; ++i) {
    const CropPlan plan =
        plan_crop({.pad = 2, .random_crop = true, .mirror = true}, {8, 8}, {8, 8}, random);
    shifts.emplace(plan.source.x - plan.target.x, plan.source.y - plan.target.y);
    mirrored += plan.mirror ? 1 : 0;
  }
  CHECK(shifts.size() == 25);
  CHECK(*shifts.begin() == std::pair(-2.0, -2.0));
  CHECK(*shifts.rbegin() == std::pair(2.0, 2.0));
  CHECK(mirrored == Approx(1000).margin(80));
}

TEST_CASE("random resized crops fill their ranges of area and aspect") {
  const Augmentation augmentation{.random_resized_crop = true, .min_area = 0.1, .max_area = 0.5};
  Random random(3);
  std::set<double> areas;
  std::set<double> aspects;
  for (int i = 0; i < 2000; ++i) {
    const Box box = plan_crop(augmentation, {1000, 1000}, {8, 8}, random).source;
    areas.insert(box.width * box.height / 1e6);
    aspects.insert(box.width / box.height);
  }
  CHECK(*areas.begin() == Approx(0.1).margin(0.005));
  CHECK(*areas.rbegin() == Approx(0.5).margin(0.005));
  CHECK(*aspects.begin() == Approx(3.0 / 4).margin(0.01));
  CHECK(*aspects.rbegin() == Approx(4.0 / 3).margin(0.01));
}

TEST_CASE("an image too thin for any random resized crop gives its centre") {
  CHECK(plan_once({.random_resized_crop = true}, {1000, 6}, {8, 8}).source == Box{496, 0, 8, 6});
}

TEST_CASE("every plan stays inside the image and the output") {
  Random random(4);
  const auto side = [&] { return between(random, 1, random.below(8) == 0 ? 65'500 : 40); };
  for (int round = 0; round < 5000; ++round) {
    Augmentation augmentation{.random_resized_crop = random.below(3) == 0};
    if (!augmentation.random_resized_crop) {
      augmentation.resize = random.below(2) == 0 ? 0 : between(random, 1, 16'384);
      augmentation.pad = random.below(2) == 0 ? 0 : between(random, 1, 30);
      augmentation.random_crop = random.below(2) == 0;
    }
    const Size image{side(), side()};
    const Size output{between(random, 1, 50), between(random, 1, 50)};
    const auto [box, target, mirror] = plan_crop(augmentation, image, output, random);
    CAPTURE(round);
    REQUIRE((augmentation.pad > 0 || target == Rect{0, 0, output.width, output.height}));
    if (target == Rect{}) continue;
    REQUIRE((target.x >= 0 && target.width > 0 && target.x + target.width <= output.width &&
             target.y >= 0 && target.height > 0 && target.y + target.height <= output.height));
    REQUIRE((box.x >= 0 && box.width > 0 && box.x + box.width < image.width + 1e-6 && box.y >= 0 &&
             box.height > 0 && box.y + box.height < image.height + 1e-6));
  }
}

TEST_CASE("augmentation that cannot work is a usage error") {
  const ImageShape shape{3, 8, 8};
  CHECK_THROWS_AS(validate(Augmentation{}, {2, 8, 8}), UsageError);
  CHECK_THROWS_WITH(validate(Augmentation{}, {3, 0, 8}), Says("height"));
  CHECK_THROWS_WITH(validate({.pad = -1}, shape), Says("padding"));
  CHECK_THROWS_WITH(validate({.fill = 256}, shape), Says("not 256"));
  CHECK_THROWS_WITH(validate({.random_resized_crop = true, .pad = 4}, shape), Says("combined"));
  CHECK_THROWS_WITH(validate({.random_resized_crop = true, .min_area = 2}, shape), Says("area"));
  CHECK_THROWS_WITH(validate({.random_resized_crop = true, .min_aspect = 0}, shape),
                    Says("aspect"));
}

TEST_CASE("each kind of colour jitter blends with its own image by a factor in its range") {
  const int kind = GENERATE(0, 1, 2);
  const Bytes pixels = {140, 90, 60, 60, 110, 150, 40, 40, 40, 150, 150, 100};
  const auto grey = [&](std::size_t pixel) {
    return 0.299 * pixels[3 * pixel] + 0.587 * pixels[3 * pixel + 1] +
           0.114 * pixels[3 * pixel + 2];
  };
  const auto other = [&](std::size_t at) {
    return kind == 0 ? 0 : kind == 1 ? (grey(0) + grey(1) + grey(2) + grey(3)) / 4 : grey(at / 3);
  };
  ColourJitter jitter;
  (kind == 0 ? jitter.brightness : kind == 1 ? jitter.contrast : jitter.saturation) = 0.4;
  double lowest = 2;
  double highest = 0;
  for (int seed = 0; seed < 200; ++seed) {
    Random random(seed);
    Bytes out = pixels;
    jitter_colours(jitter, out, 3, random);
    double product = 0;
    double square = 0;
    for (std::size_t at = 0; at < out.size(); ++at) {
      product += (out[at] - other(at)) * (pixels[at] - other(at));
      square += std::pow(pixels[at] - other(at), 2);
    }
    const double factor = product / square;
    for (std::size_t at = 0; at < out.size(); ++at) {
      REQUIRE(std::abs(other(at) + factor * (pixels[at] - other(at)) - out[at]) < 1.2);
    }
    lowest = std::min(lowest, factor);
    highest = std::max(highest, factor);
  }
  CHECK(lowest == Approx(0.6).margin(0.03));
  CHECK(highest == Approx(1.4).margin(0.03));
}

TEST_CASE("lighting noise shifts all pixels alike and mostly along grey without wrapping") {
  double red_squares = 0;
  double difference_squares = 0;
  constexpr int kRounds = 2000;
  for (int seed = 0; seed < kRounds; ++seed) {
    Random random(seed);
    Bytes out = {100, 100, 100, 150, 150, 150, 0, 0, 0, 255, 255, 255};
    jitter_colours({.lighting = 0.1}, out, 3, random);
    REQUIRE(out[3] - out[0] == 50);
    REQUIRE(out[6] == std::max(out[0] - 100, 0));
    REQUIRE(out[9] == std::min(out[0] + 155, 255));
    red_squares += std::pow(out[0] - 100, 2);
    difference_squares += std::pow(out[0] - out[2], 2);
  }
  CHECK(std::sqrt(red_squares / kRounds) == Approx(3.17).margin(0.2));
  CHECK(std::sqrt(difference_squares / kRounds) < 1);
}

}  // namespace
}  // namespace paceline::test
