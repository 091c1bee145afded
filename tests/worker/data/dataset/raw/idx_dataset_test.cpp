#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/dataset/dataset.h"

namespace paceline::test {
namespace {

Bytes all_pixels(const Dataset& dataset) {
  Bytes all;
  Bytes buffer;
  for (std::uint64_t i = 0; i < dataset.size(); ++i) {
    for (const std::uint8_t value : dataset.read(i, buffer)) all.push_back(value);
  }
  return all;
}

TEST_CASE("IDX files read back under each usual pair of names") {
  const auto [images, labels, channels] = GENERATE(table<std::string, std::string, int>({
      {"train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz", 1},
      {"train-images.idx3-ubyte", "train-labels.idx1-ubyte", 1},
      {"x-images-idx4-ubyte", "x-labels-idx1-ubyte", 3},
      {"t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte.gz", 1},
      {"t10k-images-idx3-ubyte.gz", "t10k-labels.idx1-ubyte", 1},
  }));
  const TempDir dir;
  const std::filesystem::path folder = dir / "my images é idx3";
  std::filesystem::create_directory(folder);
  Random random(1);
  const ImageShape shape{channels, 5, 7};
  const Bytes pixels = noise(3 * shape.size(), random);
  std::filesystem::remove(write_idx(folder / images, shape, pixels, Bytes{0, 0, 0}));
  write_bytes(folder / labels, idx_bytes(8, {3}, Bytes{4, 0, 200}));

  const auto dataset = open_dataset(folder / images);
  CHECK(dataset->native_shape() == shape);
  CHECK(all_pixels(*dataset) == pixels);
  CHECK(dataset->label(0) == 4);
  CHECK(dataset->classes() == 201);
}

TEST_CASE("IDX labels may be wide but not negative") {
  const TempDir dir;
  const auto labels = write_idx(dir / "images", {1, 1, 1}, Bytes{0, 0}, Bytes{0, 0});
  write_bytes(labels, idx_bytes(0x0B, {2}, Bytes{0, 1, 3, 0xE7}));
  CHECK(open_dataset(dir / "images")->label(1) == 999);
  write_bytes(labels, idx_bytes(0x0C, {2}, Bytes{0, 0, 0, 1, 0xFF, 0xFF, 0xFF, 0xFE}));
  CHECK_THROWS_WITH(open_dataset(dir / "images"), Says("label 1 of") && Says("is -2"));
}

TEST_CASE("IDX files that do not fit together are refused with the cause") {
  const TempDir dir;
  const auto images = dir / "a-images-idx3-ubyte";
  const auto labels = write_idx(images, {1, 2, 2}, Bytes(8), Bytes(2));
  CHECK_THROWS_WITH(open_dataset(labels), Says("holds labels"));
  CHECK_THROWS_WITH(open_dataset(images, dir / "a.idx"), Says("takes no index"));
  std::filesystem::copy(images, dir / "pixels");
  CHECK_THROWS_WITH(open_dataset(dir / "pixels"), Says("cannot tell where the labels"));
  write_bytes(labels, idx_bytes(8, {3}, Bytes(3)));
  CHECK_THROWS_WITH(open_dataset(images), Says("has 2 images") && Says("has 3 labels"));
  std::filesystem::remove(labels);
  CHECK_THROWS_WITH(open_dataset(images), Says("there is no a-labels-idx1-ubyte"));
}

TEST_CASE("the header of an IDX file is not trusted") {
  const TempDir dir;
  const auto images = dir / GENERATE("images", "images.gz");
  write_idx(images, {1, 2, 2}, Bytes(8), Bytes(2));
  const auto open = [&](std::uint8_t type, const std::vector<std::uint32_t>& sides, int bytes) {
    write_bytes(images, idx_bytes(type, sides, Bytes(bytes)));
    open_dataset(images);
  };
  CHECK_THROWS_WITH(open(8, {2, 2, 2}, 7), Says("cut short"));
  CHECK_THROWS_WITH(open(8, {2, 2, 2}, 9), Says("holds more than"));
  CHECK_THROWS_WITH(open(8, {~0U, ~0U, ~0U}, 8), Says("cut short"));
  CHECK_THROWS_WITH(open(8, {0, 2, 2}, 0), Says("is empty"));
  CHECK_THROWS_WITH(open(8, {2, 3, 4, 4}, 96), Says("with 1 or 3 channels"));
  CHECK_THROWS_WITH(open(8, {2, 4}, 8), Says("has shape 2 x 4"));
  CHECK_THROWS_WITH(open(8, std::vector(255, 1U), 1), Says("states 255 axes"));
  CHECK_THROWS_WITH(open(0x0B, {2, 2, 2}, 16), Says("not unsigned bytes"));
  CHECK_THROWS_WITH(open(0x0D, {2, 2, 2}, 32), Says("floating-point"));
}

TEST_CASE("a corrupt gzip IDX file is refused by name or reads unchanged") {
  const TempDir dir;
  Random random(2);
  const Bytes pixels = noise(400, random);
  write_idx(dir / "images.gz", {1, 10, 10}, pixels, Bytes(4));
  const Bytes good = read_bytes(dir / "images.gz");
  int refused = 0;
  for (int round = 0; round < 400; ++round) {
    Bytes file = good;
    corrupt(file, random);
    write_bytes(dir / "images", file);
    CAPTURE(round);
    try {
      const Bytes found = all_pixels(*open_dataset(dir / "images"));
      REQUIRE(found == pixels);
    } catch (const Error& error) {
      ++refused;
      REQUIRE_THAT(error.what(), Says((dir / "images").native()));
    }
  }
  CHECK(refused > 300);
}

}  // namespace
}  // namespace paceline::test
