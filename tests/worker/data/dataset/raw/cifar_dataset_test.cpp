#include "worker/data/dataset/raw/cifar_dataset.h"

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

// Each image is red 10, green 20 and blue 30, but for a red of 99 in its second pixel.
void write_cifar(const std::filesystem::path& path, const std::vector<Bytes>& labels) {
  Bytes file;
  for (const Bytes& row : labels) {
    file.insert(file.end(), row.begin(), row.end());
    for (const std::uint8_t value : Bytes{10, 20, 30}) file.resize(file.size() + 1024, value);
    file[file.size() - 3071] = 99;
  }
  write_bytes(path, file);
}

struct Cifar10 {
  Cifar10() {
    write_cifar(folder / "data_batch_1.bin", {{1}, {0}});
    write_cifar(folder / "data_batch_2.bin", {{2}, {1}});
    write_cifar(folder / "test_batch.bin", {{2}});
    write_text(folder / "batches.meta.txt", "airplane\nautomobile\nbird\n\n");
    write_text(folder / "readme.html", "<meta>");
  }

  TempDir dir;
  std::filesystem::path folder = dir / "cifar-10-batches-bin";
};

TEST_CASE_METHOD(Cifar10, "CIFAR-10's folder gives each split its rows and the class names") {
  DataSource source{.path = GENERATE(false, true) ? dir.path() : folder};
  const auto data = open_dataset(source);
  CHECK(labels_of(*data) == std::vector{1, 0, 2, 1});
  CHECK(data->info().class_names == std::vector<std::string>{"airplane", "automobile", "bird"});
  const Bytes pixels = image_of(*data, 3);
  CHECK(Bytes(pixels.data(), &pixels[7]) == Bytes{10, 20, 30, 99, 20, 30, 10});
  CHECK_THAT(data->describe_sample(3), Says("image 1 of") && Says("data_batch_2.bin"));
  CHECK_THAT(data->info().unused.describe(), Says("2 files") && Says("readme.html"));
  source.split = Split::kValidation;
  CHECK(labels_of(*open_dataset(source)) == std::vector{2});
}

TEST_CASE_METHOD(Cifar10,
                 "CIFAR's files are refused if one is missing or cut or not what it seems") {
  CHECK_THROWS_WITH(open_dataset(folder / "*.bin"), Says("both training and validation"));
  write_cifar(dir / "data_batch_1.bin", {{1}});
  write_cifar(dir / "data_batch_3.bin", {{1}});
  CHECK_THROWS_WITH(open_dataset(dir / "data_batch_*"), Says("lacks") && Says("data_batch_2.bin"));
  write_cifar(folder / "data_batch_2.bin", {{2}, {10}});
  CHECK_THROWS_WITH(open_dataset(folder), Says("image 1 has label 10"));
  std::filesystem::resize_file(folder / "data_batch_2.bin", 5000);
  CHECK_THROWS_WITH(open_dataset(folder), Says("data_batch_2.bin is cut short"));
  std::filesystem::resize_file(folder / "data_batch_2.bin", 30'730'000);
  CHECK_THROWS_WITH(open_dataset(folder), Says("data_batch_3.bin is missing"));
}

TEST_CASE("CIFAR-100 has its fine labels unless the coarse are chosen") {
  const TempDir dir;
  write_cifar(dir / "train.bin", {{1, 2}, {0, 1}});
  write_text(dir / "fine_label_names.txt", "apple\nfish\nbaby\n");
  write_text(dir / "coarse_label_names.txt", "animals\npeople\n");
  DataSource source{.path = dir.path()};
  CHECK(labels_of(*open_dataset(source)) == std::vector{2, 1});
  CHECK(image_of(*open_dataset(source), 1)[3] == 99);
  source.label_index = 0;
  CHECK(labels_of(*open_dataset(source)) == std::vector{1, 0});
  CHECK(open_dataset(source)->info().class_names.back() == "people");
}

}  // namespace
}  // namespace paceline::test
