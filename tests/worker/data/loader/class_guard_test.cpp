#include "worker/data/loader/class_guard.h"

#include <fmt/format.h>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/loader/loader.h"

namespace paceline::test {
namespace {

// Loads 40 cats and `dogs` dogs, of which the first `unusable` are HEIF. Returns how many it skips.
std::size_t skipped_with_dogs(int dogs, int unusable, bool guard_classes = true) {
  const TempDir dir;
  const Bytes sound = encode_png({1, 1, 1}, Bytes{0});
  const Bytes heif = {0, 0, 0, 24, 'f', 't', 'y', 'p', 'h', 'e', 'i', 'c'};
  for (int i = 0; i < 40; ++i) write_bytes(dir / fmt::format("d/cat/{}.jpg", i), sound);
  for (int i = 0; i < dogs; ++i) {
    write_bytes(dir / fmt::format("d/dog/{:02}.jpg", i), i < unusable ? heif : sound);
  }
  const auto data = open_dataset(dir / "d");
  Loader loader(*data, {.shape = {1, 1, 1},
                        .batch = 40 + dogs,
                        .skip_damaged = true,
                        .guard_classes = guard_classes});
  loader.request(0, {0, data->size()});
  return loader.next().skipped.size();
}

TEST_CASE("skipping may not take most of a class") {
  CHECK_THROWS_WITH(skipped_with_dogs(5, 5),
                    Says("class 'dog' would be lost: 5 of its 5 images cannot be used") &&
                        Says("dog/00.jpg") && Says("heif-convert"));
  CHECK_THROWS_WITH(skipped_with_dogs(5, 3), Says("3 of its 5 images"));
  CHECK_THROWS_WITH(skipped_with_dogs(64, 48), Says("12 of 16 tried among its 64 images"));
}

TEST_CASE("skipping may take half of a class, or all if the guard is off") {
  CHECK(skipped_with_dogs(2, 1) == 1);
  CHECK(skipped_with_dogs(64, 20) == 20);
  CHECK(skipped_with_dogs(5, 5, false) == 5);
}

TEST_CASE("a data set of one image to a class may lose one") {
  const TempDir dir;
  write_bytes(dir / "cat/1.png", encode_png({1, 1, 1}, Bytes{0}));
  write_bytes(dir / "dog/1.png", Bytes{});
  const auto data = open_dataset(dir.path());
  CHECK_NOTHROW(ClassGuard(*data).check(1, "the image is empty"));
}

}  // namespace
}  // namespace paceline::test
